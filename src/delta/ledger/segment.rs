//! A ledger's records, and the sorted files that hold most of them. A stored format; see docs/internals/format.md.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};

use crate::delta::{NOTES, Store, disk_failure};

/// One read from disk finds a record among this many.
const BLOCK_RECORDS: u64 = 64;
const DOWNLOADED_BYTES: u64 = 8 << 20;
const HEAD_BYTES: usize = 20;

pub type Record = (u128, Vec<u8>);

pub fn write(out: &mut impl Write, id: u128, value: &[u8]) -> std::io::Result<()> {
    [&id.to_be_bytes()[..], &(value.len() as u32).to_be_bytes(), value].into_iter().try_for_each(|it| out.write_all(it))
}

pub fn records(mut input: impl BufRead) -> impl Iterator<Item = Result<Record>> {
    let mut read = move || {
        if input.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let (mut id, mut length, mut value) = ([0; 16], [0; 4], Vec::new());
        input.read_exact(&mut id).and_then(|()| input.read_exact(&mut length)).context("a record is cut short")?;
        let length = u32::from_be_bytes(length).into();
        ensure!(input.by_ref().take(length).read_to_end(&mut value)? as u64 == length, "a record is cut short");
        Ok(Some((u128::from_be_bytes(id), value)))
    };
    std::iter::from_fn(move || read().transpose())
}

pub fn path(name: i64) -> String {
    format!("{NOTES}/ledger-{name:016x}.bin")
}

/// A copy on local disk.
pub struct Segment {
    pub name: i64,
    pub bytes: u64,
    file: File,
    /// Each block's first id and offset.
    blocks: Vec<(u128, u64)>,
}

/// Reads a file from an offset, whatever else reads it.
struct At<'a>(&'a File, u64);

impl Read for At<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|count| self.1 += *count as u64)
    }
}

impl Segment {
    fn of(name: i64, file: File) -> Result<Self> {
        let (mut blocks, mut bytes) = (Vec::new(), 0);
        for (record, number) in records(BufReader::new(At(&file, 0))).zip(0..) {
            let (id, value) = record?;
            blocks.extend((number % BLOCK_RECORDS == 0).then_some((id, bytes)));
            bytes += (HEAD_BYTES + value.len()) as u64;
        }
        Ok(Self { name, bytes, file, blocks })
    }

    pub async fn load(store: &Store, name: i64, bytes: u64) -> Result<Self> {
        let mut file = tempfile::tempfile().with_context(disk_failure)?;
        for start in (0..bytes).step_by(DOWNLOADED_BYTES as usize) {
            let range = start..bytes.min(start + DOWNLOADED_BYTES);
            file.write_all(&store.read_ranges(&path(name), &[range], 0).await?.concat()).with_context(disk_failure)?;
        }
        store.world.compute(move || Self::of(name, file)).await
    }

    /// Of equal ids, the first source's record holds.
    pub fn merge(name: i64, sources: Vec<Box<dyn Iterator<Item = Result<Record>> + '_>>) -> Result<Self> {
        let mut out = BufWriter::new(tempfile::tempfile().with_context(disk_failure)?);
        merged(sources, |id, value| write(&mut out, id, value).with_context(disk_failure))?;
        Self::of(name, out.into_inner().with_context(disk_failure)?)
    }

    pub async fn upload(&self, store: &Store) -> Result<()> {
        let mut file = self.file.try_clone()?;
        file.rewind()?;
        store.put_file(&path(self.name), file).await
    }

    pub fn all(&self) -> impl Iterator<Item = Result<Record>> {
        records(BufReader::with_capacity(1 << 16, At(&self.file, 0)))
    }

    pub fn get(&self, id: u128) -> Result<Option<Vec<u8>>> {
        let Some(block) = self.blocks.partition_point(|(first, _)| *first <= id).checked_sub(1) else {
            return Ok(None);
        };
        let (start, end) = (self.blocks[block].1, self.blocks.get(block + 1).map_or(self.bytes, |next| next.1));
        let mut bytes = vec![0; (end - start) as usize];
        self.file.read_exact_at(&mut bytes, start).with_context(disk_failure)?;
        let mut rest = &bytes[..];
        while let Some((own, after)) = rest.split_first_chunk::<16>()
            && let Some((length, after)) = after.split_first_chunk::<4>()
            && let Some((value, after)) = after.split_at_checked(u32::from_be_bytes(*length) as usize)
        {
            if u128::from_be_bytes(*own) == id {
                return Ok(Some(value.to_vec()));
            }
            rest = after;
        }
        Ok(None)
    }
}

/// Gives each id once and in order, with the value of the first source that has it.
pub fn merged(
    mut sources: Vec<Box<dyn Iterator<Item = Result<Record>> + '_>>,
    mut take: impl FnMut(u128, &[u8]) -> Result<()>,
) -> Result<()> {
    let mut heads = sources.iter_mut().map(|source| source.next().transpose()).collect::<Result<Vec<_>>>()?;
    while let Some((id, value)) = heads.iter().flatten().min_by_key(|(id, _)| *id) {
        take(*id, value)?;
        let id = *id;
        for (head, source) in
            heads.iter_mut().zip(&mut sources).filter(|(head, _)| head.as_ref().is_some_and(|it| it.0 == id))
        {
            *head = source.next().transpose()?;
        }
    }
    Ok(())
}
