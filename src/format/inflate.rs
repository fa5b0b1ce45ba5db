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

/// Firehose puts line ends between members, and may compress them all again. False, with nothing added, if the data
/// is damaged or too long.
pub(super) fn inflate_into(mut bytes: &[u8], out: &mut Vec<u8>, is_outer: bool) -> bool {
    let (start, limit) = (out.len(), MAX_RECORD_BYTES as u64 + 1);
    let mut is_whole = bytes[0] == 0x1F
        || zstd_decoder(std::mem::take(&mut bytes)).and_then(|it| it.take(limit).read_to_end(out)).is_ok();
    while is_whole && !bytes.is_empty() && out.len() - start <= MAX_RECORD_BYTES {
        is_whole = flate2::bufread::GzDecoder::new(&mut bytes).take(limit).read_to_end(out).is_ok();
        bytes = bytes.trim_ascii_start();
    }
    if !is_whole || out.len() - start > MAX_RECORD_BYTES {
        out.truncate(start);
        return false;
    }
    !(is_outer && is_compressed(&out[start..])) || inflate_into(&out.split_off(start), out, false)
}

/// The batch in UTF-8. A dead letter may have been converted already.
pub fn transcode(mut batch: Batch, encoding: &'static encoding_rs::Encoding) -> Batch {
    let (mut data, mut messages) = (Vec::with_capacity(batch.data.len()), std::mem::take(&mut batch.messages));
    for message in &mut messages {
        let (start, bytes) = (data.len() as u32, batch.bytes(message));
        match batch.provenance(message).letter.is_some()
            && std::str::from_utf8(bytes).is_ok_and(|it| !it.contains('\0'))
        {
            true => data.extend_from_slice(bytes),
            false => data.extend_from_slice(encoding.decode(bytes).0.as_bytes()),
        }
        (message.start, message.end) = (start, data.len() as u32);
    }
    Batch { data: data.into(), messages, ..batch }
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
        if !(is_compressed(bytes) && size < MOST_BYTES && inflate_into(bytes, &mut data, true)) {
            data.extend_from_slice(bytes);
        }
        separators += data[start as usize..].iter().filter(|byte| matches!(byte, b'\n' | b',' | b'{' | b'\\')).count();
        messages.push(Message { start, end: data.len() as u32, tag: message.tag });
    }
    let rest = batch.split_after(messages.len());
    data.shrink_to_fit();
    (Batch { data: data.into(), messages, ..batch }, rest)
}
