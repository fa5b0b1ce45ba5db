//! Which of a column's values are null, kept so that adding a value costs one increment.

use std::ops::Range;

use arrow_buffer::{BooleanBufferBuilder, NullBuffer};

#[derive(Default)]
pub struct Validity {
    length: usize,
    /// Sorted, and not empty.
    null_runs: Vec<Range<usize>>,
}

impl Validity {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.length
    }

    #[inline(always)]
    pub fn push_value(&mut self) {
        self.length += 1;
    }

    /// `length` is more than the present one.
    pub fn pad(&mut self, length: usize) {
        match self.null_runs.last_mut() {
            Some(run) if run.end == self.length => run.end = length,
            _ => self.null_runs.push(self.length..length),
        }
        self.length = length;
    }

    /// `length` is no more than the present one.
    pub fn truncate(&mut self, length: usize) {
        while self.null_runs.pop_if(|run| run.start >= length).is_some() {}
        if let Some(run) = self.null_runs.last_mut() {
            run.end = run.end.min(length);
        }
        self.length = length;
    }

    /// Whether `row` is the last, and has a value.
    #[inline]
    pub fn ends_with_value(&self, row: usize) -> bool {
        self.length == row + 1 && self.null_runs.last().is_none_or(|run| run.end <= row)
    }

    pub fn finish(&self) -> Option<NullBuffer> {
        self.null_runs.first()?;
        let mut bits = BooleanBufferBuilder::new(self.length);
        for run in &self.null_runs {
            bits.append_n(run.start - bits.len(), true);
            bits.append_n(run.len(), false);
        }
        bits.append_n(self.length - bits.len(), true);
        Some(bits.finish().into())
    }
}
