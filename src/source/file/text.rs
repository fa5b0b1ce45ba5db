//! Turns a file's bytes into its text: decompressed, and for JSON in UTF-8.

use std::fs::File;
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::members::{Checksums, Codec, Input, Members, Verified};
use super::spool::Spool;
use crate::meter::Meter;
use crate::model::Format;

pub type Text = Box<dyn Read + Send>;

pub fn of_file(mut file: File, meter: Option<Arc<Meter>>, format: Format, checksums: Checksums) -> io::Result<Text> {
    let mut head = Vec::new();
    (&file).take(4).read_to_end(&mut head)?;
    file.rewind()?;
    let file = Box::new(Counted { file, position: 0, meter });
    Ok(match Codec::of(&head) {
        Some(codec) => in_utf8(Box::new(Members::new(file, codec, checksums)), format),
        None => in_utf8(file, format),
    })
}

pub fn of_pipe(pipe: Text, format: Format) -> io::Result<Text> {
    let ((head, pipe), checksums) = (peek(pipe)?, Checksums::BeforeText(Verified::default()));
    Ok(match Codec::of(&head) {
        Some(codec) => in_utf8(Box::new(Members::new(Box::new(Spool::new(pipe)), codec, checksums)), format),
        None => in_utf8(pipe, format),
    })
}

/// The byte order mark decides, and text without one passes as it is.
fn in_utf8(text: Text, format: Format) -> Text {
    match format {
        Format::Json => Box::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(text)),
        Format::Avro | Format::Raw => text,
    }
}

/// The first four bytes, or the first line if that is shorter, and a reader that still has them.
fn peek(mut input: Text) -> io::Result<(Vec<u8>, Text)> {
    let mut head = Vec::new();
    while head.len() < 4 && !matches!(head[..], [1..=0x7F, b'\n'] | [1..=0x7F, 1..=0x7F, b'\n']) {
        if input.by_ref().take(1).read_to_end(&mut head)? == 0 {
            break;
        }
    }
    Ok((head.clone(), Box::new(Cursor::new(head).chain(input))))
}

/// Reads up to `limit` bytes. Compressed data that is cut short ends there.
pub fn read_some(text: &mut Text, limit: u64, into: &mut Vec<u8>) -> io::Result<()> {
    match text.take(limit).read_to_end(into) {
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
        _ => Ok(()),
    }
}

/// Tells the meter how much of a file has been read.
struct Counted {
    file: File,
    position: u64,
    meter: Option<Arc<Meter>>,
}

impl Counted {
    fn move_to(&mut self, position: u64) {
        if let Some(meter) = &self.meter {
            // The sum wraps, so going back subtracts.
            meter.input_read.fetch_add(position.wrapping_sub(self.position), Ordering::Relaxed);
        }
        self.position = position;
    }
}

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        self.move_to(self.position + count as u64);
        Ok(count)
    }
}

impl Seek for Counted {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to).inspect(|position| self.move_to(*position))
    }

    fn stream_position(&mut self) -> io::Result<u64> {
        Ok(self.position)
    }
}

impl Input for Counted {}
