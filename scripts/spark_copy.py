"""Has Spark read Parquet files in its default settings, and write their rows out again to be checked.

Usage: spark_copy.py FOLDER..., where each folder holds files of one schema. The copy is FOLDER/copy.
"""

import sys

from pyspark.sql import SparkSession

SETTINGS = {
    "spark.master": "local[1]",
    "spark.ui.enabled": "false",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    # These two bear only on the copy.
    "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
}

if __name__ == "__main__":
    spark = SparkSession.builder.config(map=SETTINGS).getOrCreate()
    for folder in sys.argv[1:]:
        spark.read.parquet(folder).write.parquet(f"{folder}/copy")
    spark.stop()
