//! Turns a file's bytes into its text: decompressed, and for JSON in UTF-8.

use std::fs::File;
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::cutter::text_of_parquet;
use super::members::{Checksums, Codec, Input, Members, Verified};
use super::spool::Spool;
use crate::meter::Meter;
use crate::model::Format;

pub type Text = Box<dyn Read + Send>;
/// A format, and the encoding of text that has no byte order mark.
pub type Form = (Format, Option<&'static encoding_rs::Encoding>);

pub fn of_file(mut file: File, meter: Option<Arc<Meter>>, form: Form, checksums: Checksums) -> io::Result<Text> {
    if form.0 == Format::Parquet {
        return text_of_parquet(file);
    }
    let head = head(&mut file)?;
    let file = Box::new(Counted { file, position: 0, meter });
    match Codec::of(&head) {
        Some(codec) => Ok(in_utf8(Box::new(Twice::Unread(Box::new(Members::new(file, codec, checksums)))), form)),
        None => Ok(in_utf8(file, form)),
    }
}

pub fn head(file: &mut File) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    file.take(4).read_to_end(&mut head)?;
    file.rewind().map(|()| head)
}

pub fn of_pipe(pipe: Text, form: Form) -> io::Result<Text> {
    let (text, was_compressed) = unpacked(pipe)?;
    Ok(in_utf8(if was_compressed { Box::new(Twice::Unread(text)) } else { text }, form))
}

/// Also gives whether it was compressed.
fn unpacked(input: Text) -> io::Result<(Text, bool)> {
    let ((head, input), checksums) = (peek(input)?, Checksums::BeforeText(Verified::default()));
    Ok(match Codec::of(&head) {
        Some(codec) => (Box::new(Members::new(Box::new(Spool::new(input)), codec, checksums)), true),
        None => (input, false),
    })
}

/// Firehose may compress what is compressed already.
enum Twice {
    Unread(Text),
    Reading(Text),
}

impl Read for Twice {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Self::Unread(outer) = self {
            let mut head = Vec::new();
            // A failure is met again, after the text that came before it.
            let _ = outer.take(2).read_to_end(&mut head);
            let (is_packed, outer) = (Codec::of(&head).is_some(), std::mem::replace(outer, Box::new(io::empty())));
            let text = Box::new(Cursor::new(head).chain(outer));
            *self = Self::Reading(if is_packed { unpacked(text)?.0 } else { text });
        }
        let (Self::Unread(text) | Self::Reading(text)) = self;
        text.read(buffer)
    }
}

/// The byte order mark decides, then the encoding that was given, and other text passes as it is.
fn in_utf8(text: Text, (format, encoding): Form) -> Text {
    match format {
        Format::Json | Format::Csv => Box::new(
            DecodeReaderBytesBuilder::new()
                .encoding(encoding)
                .bom_override(true)
                .utf8_passthru(true)
                .strip_bom(true)
                .build(text),
        ),
        Format::Avro | Format::Raw | Format::Parquet => text,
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
