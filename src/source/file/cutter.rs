//! Gives one file's or one object's batches, whatever its format.

use std::io::{self, ErrorKind, Read};
use std::sync::Arc;

use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::file::reader::ChunkReader;

use super::chunks::Chunks;
use super::text::Text;
use crate::delta::parquet_file::in_micros;
use crate::delta::read::rows_a_batch;
use crate::format;
use crate::json::frame::Tail;
use crate::model::{Batch, Column};

enum Input {
    /// With how the last read ended, once there has been one.
    Text(Text, Option<io::Result<Tail>>),
    Rows(Box<ParquetRecordBatchReader>, Arc<[Column]>),
}

pub struct Cutter {
    pub chunks: Chunks,
    input: Input,
    /// What the end of the input means: a file may grow, and an object never does.
    end: Tail,
    /// The next batch, which shows that the one before it was not the last.
    ahead: Option<io::Result<Option<Batch>>>,
}

fn damaged(error: impl std::fmt::Display) -> io::Error {
    match error.to_string().to_lowercase() {
        words if words.contains("compile time: brotli") || words.contains("codec type lzo") => {
            io::Error::other("it is compressed with Brotli or LZO; write it with snappy, gzip, lz4 or zstd")
        }
        _ => io::Error::new(ErrorKind::InvalidData, format!("it is no whole Parquet file ({error})")),
    }
}

/// Parquet's reader panics on some damaged files.
pub fn guarded<T, E: std::fmt::Display>(read: impl FnOnce() -> Result<T, E>) -> io::Result<T> {
    crate::runtime::guarded(read).ok_or_else(|| damaged("its parts contradict each other"))?.map_err(damaged)
}

pub fn metadata(file: &impl ChunkReader) -> io::Result<ArrowReaderMetadata> {
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    guarded(|| ArrowReaderMetadata::load(file, options.clone()).and_then(|metadata| in_micros(metadata, options)))
}

impl Cutter {
    pub fn of_text(chunks: Chunks, text: Text, end: Tail) -> Self {
        Self { chunks, input: Input::Text(text, None), end, ahead: None }
    }

    /// From the row that the chunks have come to.
    pub fn of_parquet(chunks: Chunks, file: impl ChunkReader + 'static) -> io::Result<Self> {
        let metadata = metadata(&file)?;
        let (columns, indices) = format::parquet::columns(metadata.schema());
        let (mask, rows) =
            (ProjectionMask::roots(metadata.parquet_schema(), indices), rows_a_batch(metadata.metadata()));
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(file, metadata).with_projection(mask);
        let reader = guarded(|| builder.with_batch_size(rows).with_offset(chunks.rows() as usize).build())?;
        Ok(Self { chunks, input: Input::Rows(Box::new(reader), columns), end: Tail::Closed, ahead: None })
    }

    fn cut(&mut self) -> io::Result<Option<Batch>> {
        match &mut self.input {
            Input::Rows(reader, columns) => {
                let Some(rows) = guarded(|| reader.next().transpose())? else { return Ok(None) };
                Ok(Some(
                    self.chunks.take_rows(format::parquet::typed(&rows, columns).map_err(damaged)?, columns.clone()),
                ))
            }
            Input::Text(text, filled) => loop {
                let tail = match filled {
                    None | Some(Ok(Tail::More)) => Tail::More,
                    Some(Ok(_)) => self.end,
                    Some(Err(_)) => Tail::Paused,
                };
                if let Some(batch) = filled.as_ref().and_then(|_| self.chunks.take(tail)) {
                    return Ok(Some(batch));
                }
                self.chunks.check()?;
                if tail != Tail::More {
                    return filled.replace(Ok(self.end)).transpose().map(|_| None);
                }
                if filled.insert(self.chunks.fill(text)).is_err() {
                    self.chunks.cut_short();
                }
            },
        }
    }

    /// The next batch, and whether the input ends well with it.
    pub fn next(&mut self) -> io::Result<Option<(Batch, bool)>> {
        let Some(batch) = self.ahead.take().unwrap_or_else(|| self.cut())? else { return Ok(None) };
        let ahead = self.cut();
        Ok(Some((batch, matches!(self.ahead.insert(ahead), Ok(None)))))
    }
}

/// Stands for a Parquet file's text, so that its position is a text's: its hash, and then a byte for each row.
pub fn text_of_parquet(mut file: std::fs::File) -> io::Result<Text> {
    let (rows, mut hasher) =
        (metadata(&file)?.metadata().file_metadata().num_rows(), xxhash_rust::xxh3::Xxh3Default::new());
    io::Seek::rewind(&mut file)?;
    io::copy(&mut io::BufReader::with_capacity(1 << 18, file), &mut hasher)?;
    Ok(Box::new(io::Cursor::new(hasher.digest128().to_be_bytes()).chain(io::repeat(0).take(rows.max(0) as u64))))
}
