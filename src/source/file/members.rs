//! Decompresses a gzip file's members or a zstd file's frames, and gives none of one's text before its checksum passes.
//!
//! A small member is held in memory. A larger one is decompressed twice, so memory and disk stay bounded.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Cursor, ErrorKind, Read, Seek, SeekFrom};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use flate2::bufread::GzDecoder;

const HELD_BYTES: u64 = 4 << 20;
/// Of the byte that follows a zstd frame's magic number.
const ZSTD_HAS_CHECKSUM: u8 = 1 << 2;

/// Compressed bytes that can be read again.
pub trait Input: Read + Seek + Send {
    /// Nothing before this position will be read again.
    fn release(&mut self, _position: u64) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub enum Codec {
    Gzip,
    Zstd,
}

impl Codec {
    pub fn of(head: &[u8]) -> Option<Self> {
        match head {
            [0x1F, 0x8B, ..] => Some(Self::Gzip),
            // The second is a skippable frame, which parallel compressors put first.
            [0x28, 0xB5, 0x2F, 0xFD] | [0x50..=0x5F, 0x2A, 0x4D, 0x18] => Some(Self::Zstd),
            _ => None,
        }
    }
}

pub enum Checksums {
    /// For text that will land.
    BeforeText(Verified),
    /// For text that is only compared or sampled.
    AfterText,
}

/// The large members that have passed, so that going back to the table's positions does not verify them again.
#[derive(Clone, Default)]
pub struct Verified {
    /// The version of each member's file, and where the member starts.
    members: Arc<Mutex<HashSet<(u64, u64)>>>,
    file_version: u64,
}

impl Verified {
    pub fn in_file(&self, file_version: u64) -> Self {
        Self { members: self.members.clone(), file_version }
    }

    fn members(&self) -> MutexGuard<'_, HashSet<(u64, u64)>> {
        self.members.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

type Buffered = BufReader<Box<dyn Input>>;

/// Of one member.
enum Decoder {
    Gzip(Box<GzDecoder<Buffered>>),
    Zstd(zstd::Decoder<'static, Buffered>),
}

impl Decoder {
    fn new(codec: Codec, input: Buffered) -> io::Result<Self> {
        Ok(match codec {
            Codec::Gzip => Self::Gzip(Box::new(GzDecoder::new(input))),
            Codec::Zstd => Self::Zstd(zstd::Decoder::with_buffer(input)?.single_frame()),
        })
    }

    fn text(&mut self) -> &mut dyn Read {
        match self {
            Self::Gzip(decoder) => decoder,
            Self::Zstd(decoder) => decoder,
        }
    }

    fn input(&mut self) -> &mut Buffered {
        match self {
            Self::Gzip(decoder) => decoder.get_mut(),
            Self::Zstd(decoder) => decoder.get_mut(),
        }
    }

    fn into_input(self) -> Buffered {
        match self {
            Self::Gzip(decoder) => decoder.into_inner(),
            Self::Zstd(decoder) => decoder.finish(),
        }
    }
}

enum State {
    Between(Buffered),
    Streaming(Decoder),
    Ended,
    /// Every later read fails in the same way.
    Failed(ErrorKind, String),
}

/// A member that is cut short fails with `UnexpectedEof`, and a damaged one with `InvalidData`.
pub struct Members {
    codec: Codec,
    checksums: Checksums,
    state: State,
    held: Cursor<Vec<u8>>,
    /// Where the current member starts in the input.
    start: u64,
}

impl Members {
    pub fn new(input: Box<dyn Input>, codec: Codec, checksums: Checksums) -> Self {
        let state = State::Between(BufReader::with_capacity(1 << 16, input));
        Self { codec, checksums, state, held: Cursor::default(), start: 0 }
    }

    fn next_member(&mut self, mut input: Buffered) -> io::Result<State> {
        loop {
            self.start = release(&mut input)?;
            let bytes = input.fill_buf()?;
            // Tapes and some archivers pad members with zeros, and Firehose puts line ends between them.
            match bytes.iter().take_while(|byte| matches!(byte, 0 | b'\n' | b'\r')).count() {
                _ if bytes.is_empty() => return Ok(State::Ended),
                0 => break,
                zeros => input.consume(zeros),
            }
        }
        let verified = match &self.checksums {
            Checksums::BeforeText(verified)
                if !verified.members().contains(&(verified.file_version, self.start))
                    && has_checksum(self.codec, &mut input)? =>
            {
                verified
            }
            _ => return Ok(State::Streaming(Decoder::new(self.codec, input)?)),
        };
        let (mut decoder, mut text) = (Decoder::new(self.codec, input)?, std::mem::take(&mut self.held).into_inner());
        text.clear();
        if (decoder.text().take(HELD_BYTES).read_to_end(&mut text)? as u64) < HELD_BYTES {
            self.held = Cursor::new(text);
            return Ok(State::Between(decoder.into_input()));
        }
        while decoder.text().read(&mut text[..1 << 18])? > 0 {}
        verified.members().insert((verified.file_version, self.start));
        let mut input = decoder.into_input();
        input.seek(SeekFrom::Start(self.start))?;
        Ok(State::Streaming(Decoder::new(self.codec, input)?))
    }

    fn advance(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.held.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            self.state = match std::mem::replace(&mut self.state, State::Ended) {
                State::Between(input) => self.next_member(input)?,
                State::Streaming(mut decoder) => match decoder.text().read(buffer)? {
                    0 => State::Between(decoder.into_input()),
                    count => {
                        release(decoder.input())?;
                        self.state = State::Streaming(decoder);
                        return Ok(count);
                    }
                },
                State::Ended | State::Failed(..) => return Ok(0),
            };
        }
    }

    fn failure(&self, error: &io::Error) -> State {
        let member = match self.codec {
            Codec::Gzip => format!("the gzip member at byte {}", self.start),
            Codec::Zstd => format!("the zstd frame at byte {}", self.start),
        };
        match error.kind() {
            ErrorKind::UnexpectedEof => State::Failed(
                ErrorKind::UnexpectedEof,
                format!("it ends in the middle of its compressed data, in {member}"),
            ),
            // zstd's own errors are of the last kind.
            ErrorKind::InvalidInput | ErrorKind::InvalidData | ErrorKind::Other if error.raw_os_error().is_none() => {
                State::Failed(ErrorKind::InvalidData, format!("{member} is damaged ({error})"))
            }
            kind => State::Failed(kind, error.to_string()),
        }
    }
}

impl Read for Members {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if let State::Failed(kind, why) = &self.state {
                return Err(io::Error::new(*kind, why.clone()));
            }
            match self.advance(buffer) {
                Ok(count) => return Ok(count),
                Err(error) => self.state = self.failure(&error),
            }
        }
    }
}

/// Releases what has been consumed, and gives the position.
fn release(input: &mut Buffered) -> io::Result<u64> {
    let position = input.stream_position()?;
    input.get_mut().release(position)?;
    Ok(position)
}

fn has_checksum(codec: Codec, input: &mut Buffered) -> io::Result<bool> {
    let Codec::Zstd = codec else { return Ok(true) };
    let mut header = [0; 5];
    input.read_exact(&mut header)?;
    input.seek_relative(-(header.len() as i64))?;
    Ok(header[4] & ZSTD_HAS_CHECKSUM != 0)
}
