//! Messages that are compressed one by one, as CloudWatch Logs sends them.

use std::io::{self, Read};

use crate::model::{Batch, MAX_RECORD_BYTES, Message};

/// A batch is cut once it has grown to this, where a cut is allowed.
const BATCH_BYTES: usize = 2 << 20;
/// Where none is, as inside an aggregate, what is left past this stays compressed.
const MOST_BYTES: usize = 32 << 20;
/// A record of two bytes still costs hundreds, so a byte that could part two records counts as this many.
const SEPARATOR_BYTES: usize = 16;

pub fn is_compressed(bytes: &[u8]) -> bool {
    matches!(bytes, [0x1F, 0x8B, ..] | [0x28, 0xB5, 0x2F, 0xFD, ..])
}

/// A frame may ask for a window of gigabytes. This allows 32 MiB.
pub fn zstd_decoder(bytes: &[u8]) -> io::Result<impl Read> {
    let mut decoder = zstd::Decoder::with_buffer(bytes)?;
    decoder.window_log_max(25).map(|()| decoder)
}

/// False, with nothing added, if the data is damaged or too long.
fn inflate_into(bytes: &[u8], out: &mut Vec<u8>) -> bool {
    let (start, limit) = (out.len(), MAX_RECORD_BYTES as u64 + 1);
    let read = match bytes[0] {
        0x1F => flate2::bufread::MultiGzDecoder::new(bytes).take(limit).read_to_end(out),
        _ => zstd_decoder(bytes).and_then(|decoder| decoder.take(limit).read_to_end(out)),
    };
    let is_whole = read.is_ok_and(|count| count <= MAX_RECORD_BYTES);
    if !is_whole {
        out.truncate(start);
    }
    is_whole
}

/// The batch's first messages decompressed, and those that are still to be.
pub fn inflate(mut batch: Batch) -> (Batch, Option<Batch>) {
    let (mut data, mut messages, mut separators) = (Vec::new(), Vec::new(), 0);
    for message in &batch.messages {
        let size = data.len().max(separators * SEPARATOR_BYTES);
        if size >= BATCH_BYTES && !batch.provenance(message).continues {
            break;
        }
        let (start, bytes) = (data.len() as u32, batch.bytes(message));
        if !(is_compressed(bytes) && size < MOST_BYTES && inflate_into(bytes, &mut data)) {
            data.extend_from_slice(bytes);
        }
        separators += data[start as usize..].iter().filter(|byte| matches!(byte, b'\n' | b',' | b'{' | b'\\')).count();
        messages.push(Message { start, end: data.len() as u32, tag: message.tag });
    }
    let rest = batch.split_after(messages.len());
    data.shrink_to_fit();
    (Batch { data: data.into(), messages, ..batch }, rest)
}
