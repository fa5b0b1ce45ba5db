//! Cuts text into batches of whole records, and knows the position after each.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::Arc;

use arrow_array::RecordBatch;
use bytes::{Bytes, BytesMut};
use memchr::{memchr, memchr_iter};
use xxhash_rust::xxh3::Xxh3Default;

use super::position::{FileKey, Mark, Position, Stamp};
use super::text::{self, Text};
use crate::format::avro::container;
use crate::format::csv::{self, Hints};
use crate::json::frame::{self, Frame, Scan, Stop, Tail};
use crate::model::{
    AppId, Batch, Column, FileLayout, Format, MAX_RECORD_BYTES, Message, Origin, Positions, Provenance, Timestamp,
};
use crate::runtime::World;

/// Small enough that a chunk is still in the CPU's cache when it is decoded.
const CHUNK_BYTES: usize = 1 << 20;
/// What comes before the rows in the text that stands for a Parquet file.
pub const PARQUET_PREFIX: u64 = 16;
const REUSED_BUFFERS: usize = 8;
const CHUNK_MESSAGES: usize = 16 << 10;
/// How much of a record that is too long goes to the dead letters.
const KEPT_OF_OVERSIZED: usize = 1 << 20;

/// How far into a text reading has come.
#[derive(Clone, Default)]
pub struct ReadSoFar {
    offset: u64,
    lines: u64,
    hasher: Xxh3Default,
}

impl ReadSoFar {
    fn pass(&mut self, bytes: &[u8]) {
        self.offset += bytes.len() as u64;
        self.lines += memchr_iter(b'\n', bytes).count() as u64;
        self.hasher.update(bytes);
    }

    /// Reads on to `offset`, or to the end if that comes first.
    pub fn read_to(&mut self, text: &mut Text, offset: u64) -> io::Result<Mark> {
        let mut buffer = Vec::new();
        while self.offset < offset {
            buffer.clear();
            text::read_some(text, (offset - self.offset).min(1 << 18), &mut buffer)?;
            if buffer.is_empty() {
                break;
            }
            self.pass(&buffer);
        }
        Ok(self.mark())
    }

    fn mark(&self) -> Mark {
        let hash = if self.offset == 0 { 0 } else { (self.hasher.digest() >> 1) as i64 };
        Mark { offset: self.offset, hash }
    }

    fn positions(&self, owner: &Owner) -> Positions {
        match owner {
            Owner::Pipe => Positions::new(),
            Owner::File(key, stamp) => key.at(Position { mark: self.mark(), stamp: *stamp }),
            Owner::Object(id) => Positions::from([(id.clone(), self.offset as i64)]),
        }
    }
}

/// Where a text's position is kept.
#[derive(Clone)]
pub enum Owner {
    Pipe,
    File(FileKey, Stamp),
    Object(AppId),
}

pub struct Chunks {
    name: Arc<str>,
    owner: Owner,
    format: Format,
    hints: Hints,
    layout: FileLayout,
    /// Why a CSV file cannot be read.
    refusal: Option<String>,
    /// Text has been passed over unread, so its lines have not been counted.
    has_jumped: bool,
    /// A pipe has paused, so the rows that it has given must do as a sample.
    pub is_idle: bool,
    world: World,
    /// Text that has been read and not handed on. It starts at `progress`.
    buffer: Bytes,
    /// The latest whole buffers. One whose batches are gone is filled again, which spares clearing a new one.
    used: VecDeque<Bytes>,
    progress: ReadSoFar,
    oversized: Option<Oversized>,
    cut_short: bool,
    split_line: Option<u64>,
    /// An Avro container's, once it has been read.
    header: Option<Bytes>,
}

/// A record above the size limit, which is passed over without being held.
struct Oversized {
    head: Bytes,
    start: ReadSoFar,
    /// Finds the end of an object. Anything else ends with its line.
    scan: Option<Scan>,
}

impl Chunks {
    pub fn new(name: String, owner: Owner, (format, hints): (Format, &Hints), world: World) -> Self {
        let (name, buffer) = (name.into(), Bytes::new());
        Self {
            name,
            owner,
            format,
            hints: hints.clone(),
            layout: FileLayout::default(),
            refusal: None,
            has_jumped: false,
            is_idle: false,
            world,
            buffer,
            used: VecDeque::new(),
            progress: ReadSoFar::default(),
            oversized: None,
            cut_short: false,
            split_line: None,
            header: None,
        }
    }

    pub fn in_folders(mut self, folders: Arc<[u8]>) -> Self {
        self.layout.folders = folders;
        self
    }

    /// Reads a CSV header from the start of a text, and gives where it ends.
    fn find_header(&mut self, sample: &[u8], has_more: bool) -> Option<usize> {
        let (sample, is_cut) = (&sample[..sample.len().min(csv::SAMPLE_BYTES)], sample.len() > csv::SAMPLE_BYTES);
        match csv::header(sample, has_more || is_cut, &self.hints) {
            Ok(Some((header, end))) => {
                self.layout.csv = Some(Arc::new(header));
                return Some(end);
            }
            Ok(None) => self.refusal = is_cut.then(|| "has no header in its first 256 KiB; check --format".to_owned()),
            Err(why) => self.refusal = Some(why),
        }
        None
    }

    /// Goes on at an offset of a text that starts with `head`, and is then given what follows that offset.
    pub fn jump(&mut self, head: &[u8], offset: u64) {
        if self.format == Format::Csv {
            self.find_header(head, true);
        }
        (self.progress.offset, self.has_jumped) = (offset, true);
    }

    /// Of the text that has been handed on, unless some of that was not read.
    pub fn mark(&self) -> Option<Mark> {
        (!self.has_jumped).then(|| self.progress.mark())
    }

    /// How many of a Parquet file's rows are behind.
    pub fn rows(&self) -> u64 {
        self.progress.offset.saturating_sub(PARQUET_PREFIX)
    }

    pub fn take_rows(&mut self, rows: RecordBatch, columns: Arc<[Column]>) -> Batch {
        let (start, data) = (self.progress.clone(), Bytes::from(vec![0; rows.num_rows()]));
        self.progress.pass(&data);
        let messages = (0..rows.num_rows() as u32).map(|row| Message { start: row, end: row + 1, tag: 0 }).collect();
        self.layout.rows = Some((rows, columns));
        self.batch(data, messages, start, None)
    }

    pub fn skip(&mut self, text: &mut Text, offset: u64) -> io::Result<Mark> {
        if self.format == Format::Csv && offset > 0 {
            let mut start = Vec::new();
            text::read_some(text, csv::SAMPLE_BYTES as u64 + 1, &mut start)?;
            self.find_header(&start, false);
            let rest = std::mem::replace(text, Box::new(io::empty()));
            *text = Box::new(io::Cursor::new(start).chain(rest));
        }
        if self.format == Format::Avro && offset > 0 {
            let mut start = Vec::new();
            text::read_some(text, offset.min(MAX_RECORD_BYTES as u64), &mut start)?;
            self.header = container::header(&start).map(|header| Bytes::copy_from_slice(&start[..header.length]));
            self.progress.pass(&start);
        }
        self.progress.read_to(text, offset)
    }

    /// Reads another chunk, or up to the end. What was read before an error is kept.
    pub fn fill(&mut self, text: &mut Text) -> io::Result<Tail> {
        // Growing by what is held keeps the rescans of one long record linear.
        let mut filled = self.buffer.len();
        let length = if filled < CHUNK_BYTES / 2 { CHUNK_BYTES } else { filled + CHUNK_BYTES.max(filled / 2) };
        let free = self.used.iter().rposition(|used| used.is_unique() && length == CHUNK_BYTES);
        let mut buffer =
            free.and_then(|free| self.used.remove(free)).map_or_else(|| BytesMut::zeroed(length), BytesMut::from);
        buffer[..filled].copy_from_slice(&self.buffer);
        let outcome = loop {
            match text.read(&mut buffer[filled..]) {
                Ok(0) => break Ok(Tail::Paused),
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => break Err(error),
            }
            if filled == length {
                break Ok(Tail::More);
            }
        };
        if self.used.is_empty()
            && self.buffer.is_empty()
            && self.progress.offset > 0
            && matches!(self.format, Format::Raw | Format::Csv)
        {
            self.split_line = (filled > 0 && !matches!(buffer[0], b'\r' | b'\n')).then_some(self.progress.lines + 1);
        }
        // A batch holds on to its whole buffer, so a short file's must be short too.
        let buffer = buffer.freeze();
        self.buffer =
            if filled < CHUNK_BYTES / 2 { Bytes::copy_from_slice(&buffer[..filled]) } else { buffer.slice(..filled) };
        self.used.extend((length == CHUNK_BYTES).then_some(buffer));
        self.used.drain(..self.used.len().saturating_sub(REUSED_BUFFERS));
        outcome
    }

    /// Fails if what `take` has left can never become a batch.
    pub fn check(&self) -> io::Result<()> {
        if let Some(why) = &self.refusal {
            return Err(io::Error::other(format!("it {why}")));
        }
        match self.format == Format::Avro && self.buffer.len() > MAX_RECORD_BYTES {
            true => Err(io::Error::other(format!(
                "the Avro block at byte {} is damaged or longer than 16 MiB; write it with smaller blocks",
                self.progress.offset
            ))),
            false => Ok(()),
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let mut buffer = BytesMut::from(std::mem::take(&mut self.buffer));
        buffer.extend_from_slice(bytes);
        self.buffer = buffer.freeze();
    }

    pub fn held(&self) -> &[u8] {
        &self.buffer
    }

    /// The text is known to stop in mid-flow, so even a raw line needs its line end.
    pub fn cut_short(&mut self) {
        self.cut_short = true;
    }

    /// The line that landed before it was whole, if the first text after `skip` has shown one.
    pub fn split_line(&mut self) -> Option<u64> {
        self.split_line.take()
    }

    /// The line of a record that has begun and not ended.
    pub fn waiting_line(&self) -> Option<u64> {
        match (&self.oversized, self.frame(0, Tail::Paused)) {
            (Some(oversized), _) => Some(oversized.start.lines + 1),
            (None, Frame::Unfinished(at)) => {
                Some(self.progress.lines + 1 + memchr_iter(b'\n', &self.buffer[..at]).count() as u64)
            }
            _ => None,
        }
    }

    fn frame(&self, from: usize, tail: Tail) -> Frame {
        if self.format == Format::Json {
            return frame::next(&self.buffer, from, tail);
        }
        if self.format == Format::Avro {
            let marker = self.header.as_ref().and_then(|header| header.last_chunk::<16>());
            return match marker.and_then(|marker| memchr::memmem::find(&self.buffer[from..], marker)) {
                Some(length) => Frame::Record(from..from + length + 16),
                None if from == self.buffer.len() => Frame::Nothing,
                None if tail == Tail::Closed => Frame::Record(from..self.buffer.len()),
                None => Frame::Unfinished(from),
            };
        }
        if let Some(header) = &self.layout.csv {
            let rest = &self.buffer[from..];
            // A quote that has taken in this much is a stray one.
            let has_more = (tail == Tail::More || self.cut_short)
                && !(rest.len() > MAX_RECORD_BYTES && rest.trim_ascii().contains(&b'\n'));
            return match (
                csv::frame(rest, header.delimiter, has_more),
                rest.iter().position(|it| !matches!(it, b'\r' | b'\n')),
            ) {
                (Some(span), _) => Frame::Record(from + span.start..from + span.end),
                (None, Some(start)) => Frame::Unfinished(from + start),
                (None, None) => Frame::Nothing,
            };
        }
        let text = &self.buffer[..];
        let start = from + text[from..].iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count();
        let end = match memchr(b'\n', &text[start..]) {
            Some(length) => start + length,
            None if start == text.len() => return Frame::Nothing,
            None if tail == Tail::More || self.cut_short => return Frame::Unfinished(start),
            None => text.len(),
        };
        Frame::Record(start..end - usize::from(text[end - 1] == b'\r'))
    }

    /// The next batch of whole records, if one is held.
    pub fn take(&mut self, tail: Tail) -> Option<Batch> {
        if self.oversized.is_some() {
            return self.pass_oversized(tail);
        }
        if self.format == Format::Avro
            && self.header.is_none()
            && let Some(length) = container::header(&self.buffer).map(|header| header.length)
        {
            self.header = Some(Bytes::copy_from_slice(&self.buffer[..length]));
            self.discard(length);
        }
        if self.format == Format::Csv && self.layout.csv.is_none() {
            let is_due =
                self.refusal.is_none() && (tail != Tail::More || self.buffer.len() > csv::SAMPLE_BYTES || self.is_idle);
            let end =
                is_due.then(|| self.find_header(&self.buffer.clone(), tail == Tail::More || self.cut_short))??;
            self.discard(end);
        }
        let (mut messages, mut end) = (Vec::new(), 0);
        while messages.len() < CHUNK_MESSAGES && end < CHUNK_BYTES {
            match self.frame(end, tail) {
                Frame::Record(span) => {
                    messages.push(Message { start: span.start as u32, end: span.end as u32, tag: 0 });
                    end = span.end;
                }
                _ if !messages.is_empty() => break,
                Frame::Unfinished(start)
                    if self.buffer.len() - start > MAX_RECORD_BYTES && self.format != Format::Avro =>
                {
                    // The lines after a broken one may be what makes it look so long.
                    if self.format == Format::Json
                        && let Frame::Record(span) = self.frame(0, Tail::Paused)
                        && span.end < self.buffer.len()
                    {
                        return self.take(Tail::Paused);
                    }
                    self.discard(start);
                    let head = Bytes::copy_from_slice(&self.buffer[..KEPT_OF_OVERSIZED]);
                    let scan = (self.format == Format::Json && head[0] == b'{').then(Scan::default);
                    self.oversized = Some(Oversized { head, start: self.progress.clone(), scan });
                    return self.pass_oversized(tail);
                }
                // Endless blank lines must not fill the memory.
                Frame::Nothing if self.buffer.len() > CHUNK_BYTES => {
                    self.discard(self.buffer.len() - 1);
                    return None;
                }
                _ => return None,
            }
        }
        let (start, data) = (self.progress.clone(), self.buffer.split_to(end));
        self.progress.pass(&data);
        Some(self.batch(data, messages, start, None))
    }

    fn discard(&mut self, count: usize) {
        self.progress.pass(&self.buffer.split_to(count));
    }

    fn pass_oversized(&mut self, tail: Tail) -> Option<Batch> {
        let text = &self.buffer[..];
        let end = match &mut self.oversized.as_mut()?.scan {
            None => memchr(b'\n', text),
            Some(scan) => {
                let mut at = 0;
                loop {
                    let (length, stop) = scan.advance(&text[at..]);
                    at += length;
                    match stop {
                        Stop::Closed => break Some(at),
                        Stop::NextObject => scan.allow_object(),
                        Stop::Newline if text.get(at).is_none_or(|next| *next == b'{') => break Some(at - 1),
                        Stop::Newline | Stop::StrayQuote => {}
                        Stop::Exhausted => break None,
                    }
                }
            }
        };
        self.discard(end.unwrap_or(self.buffer.len()));
        if end.is_none() && tail != Tail::Closed {
            return None;
        }
        let Oversized { head, start, .. } = self.oversized.take()?;
        let message = Message { start: 0, end: head.len() as u32, tag: 0 };
        let size = self.progress.offset - start.offset;
        Some(self.batch(head, vec![message], start, Some(size)))
    }

    fn batch(&self, data: Bytes, messages: Vec<Message>, start: ReadSoFar, oversized: Option<u64>) -> Batch {
        let positions = self.progress.positions(&self.owner);
        let (name, owner, arrived, header) =
            (self.name.clone(), self.owner.clone(), self.world.now(), self.header.clone());
        let (lines, has_jumped, layout) = (std::sync::OnceLock::new(), self.has_jumped, self.layout.clone());
        let origin =
            Chunk { name, owner, layout, has_jumped, data: data.clone(), start, arrived, oversized, header, lines };
        Batch { data, messages, origin: Arc::new(origin), positions }
    }
}

struct Chunk {
    name: Arc<str>,
    owner: Owner,
    layout: FileLayout,
    has_jumped: bool,
    data: Bytes,
    start: ReadSoFar,
    arrived: Timestamp,
    /// The whole length of the one record that `data` holds the start of.
    oversized: Option<u64>,
    header: Option<Bytes>,
    /// Where the line ends are. Found only if a line number is wanted.
    lines: std::sync::OnceLock<Vec<u32>>,
}

impl Origin for Chunk {
    fn provenance(&self, _: &Message) -> Provenance<'_> {
        let (source, arrived, size, header) = (&*self.name, self.arrived, self.oversized, self.header.as_deref());
        Provenance { source, arrived, size, header, is_from_text: true, ..Provenance::default() }
    }

    fn place(&self, message: &Message, lines: usize) -> String {
        if self.layout.rows.is_some() {
            return format!("row {}", self.start.offset + u64::from(message.end) - PARQUET_PREFIX);
        }
        if self.header.is_some() || self.has_jumped {
            return format!("byte {}", self.start.offset + u64::from(message.start));
        }
        let ends = self.lines.get_or_init(|| memchr_iter(b'\n', &self.data).map(|at| at as u32).collect());
        let before = ends.partition_point(|end| *end < message.start);
        (self.start.lines + 1 + (before + lines) as u64).to_string()
    }

    fn positions_after(&self, message: &Message) -> Positions {
        let mut progress = self.start.clone();
        progress.pass(&self.data[..message.end as usize]);
        progress.positions(&self.owner)
    }

    fn layout(&self) -> Option<&FileLayout> {
        Some(&self.layout).filter(|it| it.csv.is_some() || it.rows.is_some() || !it.folders.is_empty())
    }

    fn overhead(&self) -> usize {
        self.layout.rows.as_ref().map_or(0, |(rows, _)| 2 * rows.get_array_memory_size() / rows.num_rows().max(1))
    }

    fn is_covered(&self, message: &Message, positions: &Positions) -> bool {
        let landed = match &self.owner {
            Owner::File(key, _) if !positions.is_empty() => key.offset(positions),
            Owner::Object(id) => positions.get(id).map(|offset| *offset as u64),
            _ => None,
        };
        landed.is_some_and(|landed| self.start.offset + u64::from(message.start) < landed)
    }
}
