"""Local servers that the tests, the benchmarks and the demo share."""
