//! A container's blocks, decompressed within a bound.

use std::borrow::Cow;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};

use super::container::{Header, long, sized};
use crate::format::inflate::zstd_decoder;
use crate::model::MAX_DECODED_BYTES;

/// Takes a block off the front of `rest`. Gives its number of records, and their bytes.
pub fn next<'a>(rest: &mut &'a [u8], header: &Header) -> Result<(u64, Cow<'a, [u8]>)> {
    let (count, packed) = long(rest).zip(sized(rest)).context("it is cut short")?;
    *rest = rest.strip_prefix(header.marker).context("it is cut short")?;
    let bytes = match header.codec {
        b"null" => packed.into(),
        b"deflate" => bounded(flate2::bufread::DeflateDecoder::new(packed))?.into(),
        b"zstandard" => bounded(zstd_decoder(packed)?)?.into(),
        b"snappy" => {
            let (packed, checksum) = packed.split_last_chunk::<4>().context("it is cut short")?;
            check_length(snap::raw::decompress_len(packed)?)?;
            let bytes = snap::raw::Decoder::new().decompress_vec(packed)?;
            ensure!(crc32fast::hash(&bytes).to_be_bytes() == *checksum, "its checksum is wrong");
            bytes.into()
        }
        other => bail!("its codec {:?} is not supported", String::from_utf8_lossy(other)),
    };
    Ok((count.try_into().context("a block's count is damaged")?, bytes))
}

fn bounded(decoder: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    check_length(decoder.take(MAX_DECODED_BYTES as u64).read_to_end(&mut bytes)?).map(|()| bytes)
}

fn check_length(length: usize) -> Result<()> {
    ensure!(length < MAX_DECODED_BYTES, "a block unpacks to 64 MiB or more");
    Ok(())
}
