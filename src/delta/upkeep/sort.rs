//! Sorts more rows than memory holds: sorted runs go to local disk, and are merged from there.

use std::fs::File;
use std::io::{BufReader, Seek};

use anyhow::{Context, Result};
use arrow_array::RecordBatch;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use arrow_row::{RowConverter, Rows, SortField};
use arrow_schema::Schema;
use arrow_select::interleave::interleave_record_batch;

use crate::delta::disk_failure;

/// What a run that is being read takes besides its batch: the decompressor and its window.
const READER_BYTES: usize = 512 << 10;

struct Keyed {
    rows: RecordBatch,
    keys: Rows,
}

struct Order {
    key: Vec<usize>,
    converter: RowConverter,
}

/// Sorted rows on disk.
struct Run {
    file: File,
    /// How many merges they have been through.
    level: usize,
}

struct Cursor {
    reader: StreamReader<zstd::Decoder<'static, BufReader<File>>>,
    /// With the index of its first row that has not been given.
    current: Option<(Keyed, usize)>,
}

struct Merge(Vec<Cursor>);

pub struct Sorter {
    order: Order,
    memory: usize,
    /// How many runs can be read at once. Half of the memory is for their readers, and half for their batches.
    fan_in: usize,
    held: Vec<Keyed>,
    held_bytes: usize,
    /// Their levels fall.
    runs: Vec<Run>,
    last_merge: Option<Merge>,
}

/// The places of some rows, as batch and row, in order of key.
fn sorted(parts: &[(&Keyed, std::ops::Range<usize>)]) -> Vec<(usize, usize)> {
    let places = parts.iter().enumerate().flat_map(|(part, (_, rows))| rows.clone().map(move |row| (part, row)));
    let mut places: Vec<_> = places.collect();
    // The stable sort merges stretches that are in order already, as a compacted file's are.
    places.sort_by_key(|(part, row)| parts[*part].0.keys.row(*row));
    places
}

impl Order {
    fn keyed(&self, rows: RecordBatch) -> Result<Keyed> {
        Ok(Keyed { keys: self.converter.convert_columns(rows.project(&self.key)?.columns())?, rows })
    }
}

impl Sorter {
    pub fn new(schema: &Schema, key: Vec<usize>, memory: usize) -> Result<Self> {
        let converter = RowConverter::new(
            key.iter().map(|index| SortField::new(schema.field(*index).data_type().clone())).collect(),
        )?;
        let (order, fan_in) = (Order { key, converter }, (memory / 2 / READER_BYTES).clamp(8, 64));
        Ok(Self { order, memory, fan_in, held: Vec::new(), held_bytes: 0, runs: Vec::new(), last_merge: None })
    }

    pub fn push(&mut self, rows: RecordBatch) -> Result<()> {
        let keyed = self.order.keyed(rows)?;
        self.held_bytes += keyed.rows.get_array_memory_size() + keyed.keys.size() + keyed.rows.num_rows() * 24;
        self.held.push(keyed);
        if self.held_bytes < self.memory {
            return Ok(());
        }
        self.spill()?;
        while let Some(first) = self.runs.len().checked_sub(self.fan_in)
            && self.runs.last().is_some_and(|last| last.level == self.runs[first].level)
        {
            self.merge_last(self.fan_in)?;
        }
        Ok(())
    }

    /// The next rows in order, once all have been pushed.
    pub fn next(&mut self) -> Result<Option<RecordBatch>> {
        if let Some(merge) = &mut self.last_merge {
            return merge.next(&self.order);
        }
        self.spill()?;
        while self.runs.len() > self.fan_in {
            self.merge_last(self.fan_in.min(self.runs.len() + 1 - self.fan_in))?;
        }
        self.last_merge.insert(Merge::new(std::mem::take(&mut self.runs))?).next(&self.order)
    }

    /// How many rows make a run's batch, of some that take so many bytes.
    fn batch_rows(&self, rows: usize, bytes: usize) -> usize {
        (self.memory / 2 / self.fan_in / (bytes / rows.max(1)).max(1)).max(1)
    }

    fn spill(&mut self) -> Result<()> {
        let (held, bytes) = (std::mem::take(&mut self.held), std::mem::take(&mut self.held_bytes));
        let places = sorted(&held.iter().map(|keyed| (keyed, 0..keyed.rows.num_rows())).collect::<Vec<_>>());
        let batches: Vec<_> = held.iter().map(|keyed| &keyed.rows).collect();
        let chunks = places.chunks(self.batch_rows(places.len(), bytes));
        let file = self.write(chunks.map(|places| Ok(interleave_record_batch(&batches, places)?)))?;
        self.runs.extend(file.map(|file| Run { file, level: 0 }));
        Ok(())
    }

    fn merge_last(&mut self, count: usize) -> Result<()> {
        let runs = self.runs.split_off(self.runs.len() - count);
        let (level, mut merge) = (runs[0].level + 1, Merge::new(runs)?);
        let file = self.write(std::iter::from_fn(|| merge.next(&self.order).transpose()))?;
        self.runs.extend(file.map(|file| Run { file, level }));
        Ok(())
    }

    /// `None` if there are no rows.
    fn write(&self, mut batches: impl Iterator<Item = Result<RecordBatch>>) -> Result<Option<File>> {
        let Some(first) = batches.next().transpose()? else { return Ok(None) };
        let write = || {
            let mut compressor = zstd::Encoder::new(tempfile::tempfile()?, 1)?;
            compressor.window_log(17)?;
            let mut writer = StreamWriter::try_new(compressor, &first.schema())?;
            for batch in [Ok(first)].into_iter().chain(batches) {
                let batch = batch?;
                let (count, step) =
                    (batch.num_rows(), self.batch_rows(batch.num_rows(), batch.get_array_memory_size()));
                (0..count)
                    .step_by(step)
                    .try_for_each(|start| writer.write(&batch.slice(start, step.min(count - start))))?;
            }
            let mut file = writer.into_inner()?.finish()?;
            file.rewind()?;
            anyhow::Ok(Some(file))
        };
        write().with_context(disk_failure)
    }
}

impl Merge {
    fn new(runs: Vec<Run>) -> Result<Self> {
        let open = |run: Run| {
            Ok(Cursor { reader: StreamReader::try_new(zstd::Decoder::new(run.file)?, None)?, current: None })
        };
        runs.into_iter().map(open).collect::<Result<_>>().map(Self).with_context(disk_failure)
    }

    fn next(&mut self, order: &Order) -> Result<Option<RecordBatch>> {
        for cursor in &mut self.0 {
            if cursor.current.as_ref().is_none_or(|(keyed, next)| *next == keyed.rows.num_rows()) {
                let rows = cursor.reader.next().transpose().with_context(disk_failure)?;
                cursor.current = rows.map(|rows| order.keyed(rows)).transpose()?.map(|keyed| (keyed, 0));
            }
        }
        self.0.retain(|cursor| cursor.current.is_some());
        // No row that is still on disk comes before the least of the last keys in hand.
        let in_hand = || self.0.iter().flat_map(|cursor| &cursor.current);
        let Some(bound) = in_hand().map(|(keyed, _)| keyed.keys.row(keyed.rows.num_rows() - 1)).min() else {
            return Ok(None);
        };
        let end = |keyed: &Keyed, next| {
            (next..keyed.rows.num_rows()).find(|row| keyed.keys.row(*row) > bound).unwrap_or(keyed.rows.num_rows())
        };
        let parts: Vec<_> = in_hand().map(|(keyed, next)| (keyed, *next..end(keyed, *next))).collect();
        let rows =
            interleave_record_batch(&parts.iter().map(|(keyed, _)| &keyed.rows).collect::<Vec<_>>(), &sorted(&parts))?;
        let ends: Vec<_> = parts.into_iter().map(|(_, rows)| rows.end).collect();
        self.0.iter_mut().flat_map(|cursor| &mut cursor.current).zip(ends).for_each(|((_, next), end)| *next = end);
        Ok(Some(rows))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::cast::AsArray;
    use arrow_array::types::Int64Type;
    use arrow_array::{ArrayRef, Int64Array, StringArray};

    use super::*;

    #[test]
    fn wide_rows_come_out_in_order_from_few_open_runs_and_small_batches() {
        let rows = |keys: Vec<i64>| {
            let texts: ArrayRef =
                Arc::new(StringArray::from_iter_values(keys.iter().map(|key| format!("{key:01000}"))));
            RecordBatch::try_from_iter([("key", Arc::new(Int64Array::from(keys)) as ArrayRef), ("text", texts)])
                .unwrap()
        };
        let mut sorter = Sorter::new(&rows(Vec::new()).schema(), vec![0], 16 << 10).unwrap();
        for start in (0..3000).step_by(5) {
            sorter.push(rows((start..start + 5).map(|row| row * 7 % 3000).collect())).unwrap();
            assert!(sorter.runs.len() < 3 * sorter.fan_in);
        }
        let mut next = 0;
        while let Some(batch) = sorter.next().unwrap() {
            assert!(batch.num_rows() <= 16);
            for (key, text) in
                batch["key"].as_primitive::<Int64Type>().values().iter().zip(batch["text"].as_string::<i32>())
            {
                assert_eq!((*key, text.unwrap().parse()), (next, Ok(next)));
                next += 1;
            }
        }
        assert_eq!(next, 3000);
    }
}
