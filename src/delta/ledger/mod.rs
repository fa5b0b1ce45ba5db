//! A pipeline's positions that grow without end: those of objects, and of all but its first files.
//!
//! One `txn` names a manifest, which has the latest records and names the sorted segments that have the rest. So a
//! version of the table stands for one state of its ledger, however old its log is.

mod segment;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use xxhash_rust::xxh3::xxh3_128;

pub(super) use self::segment::path;
use self::segment::{Record, Segment, merged, records};
use super::Store;
use crate::model::{AppId, FileField, FileId, Positions, SourceId};

/// A larger manifest goes into a segment.
const MANIFEST_BYTES: usize = 96 << 10;
/// The id of a manifest's record that lists its segments.
const SEGMENTS: u128 = 0;
const FILE_FIELDS: [FileField; 7] = [
    FileField::Offset,
    FileField::Hash,
    FileField::Identity,
    FileField::Modified,
    FileField::Lineage,
    FileField::Replacements,
    FileField::Finished,
];
const OWN_BITS: i64 = (1 << 31) - 1;
const ABSENT: i64 = i64::MIN;

#[derive(Clone, Default)]
pub struct Ledger {
    /// 0 for one that is empty.
    pub manifest: i64,
    recent: Arc<BTreeMap<u128, Vec<u8>>>,
    /// The oldest and largest first.
    segments: Vec<Arc<Segment>>,
}

/// What a commit does to its pipeline's ledger.
#[derive(Clone, Default)]
pub struct LedgerChange {
    /// Each object's id, what the ledger must have for it if that matters, and its new position.
    pub objects: Vec<(u128, Option<i64>, i64)>,
    pub files: BTreeMap<FileId, Vec<(FileField, i64)>>,
}

impl LedgerChange {
    pub fn is_empty(&self) -> bool {
        self.objects.is_empty() && self.files.is_empty()
    }
}

/// A file's positions.
pub struct FileRecord {
    pub file: FileId,
    numbers: [i64; FILE_FIELDS.len()],
}

impl FileRecord {
    fn id(file: &FileId) -> u128 {
        xxh3_128(format!("{}#{}", file.path, file.displaced.map_or(0, |number| u16::from(number) + 1)).as_bytes())
    }

    /// `None` for an object's record, which is shorter.
    fn parse(value: &[u8]) -> Option<Self> {
        let (numbers, rest) = value.split_at_checked(FILE_FIELDS.len() * 8)?;
        let (displaced, path) = rest.split_first()?;
        let numbers =
            numbers.as_chunks().0.iter().map(|bytes| i64::from_be_bytes(*bytes)).collect::<Vec<_>>().try_into().ok()?;
        Some(Self {
            file: FileId { path: std::str::from_utf8(path).ok()?.into(), displaced: displaced.checked_sub(1) },
            numbers,
        })
    }

    fn to_bytes(&self) -> Vec<u8> {
        let numbers = self.numbers.iter().flat_map(|number| number.to_be_bytes());
        numbers.chain([self.file.displaced.map_or(0, |it| it + 1)]).chain(self.file.path.bytes()).collect()
    }

    pub fn fields(&self) -> impl Iterator<Item = (FileField, i64)> {
        FILE_FIELDS.into_iter().zip(self.numbers).filter(|(_, number)| *number != ABSENT)
    }

    pub fn get(&self, field: FileField) -> Option<i64> {
        self.fields().find(|(own, _)| *own == field).map(|(_, number)| number)
    }
}

/// A manifest's records, and its segments' names and sizes.
async fn read_manifest(store: &Store, manifest: i64) -> Result<(BTreeMap<u128, Vec<u8>>, Vec<(i64, u64)>)> {
    let mut recent = records(&store.read(&path(manifest)).await?[..]).collect::<Result<BTreeMap<_, _>>>()?;
    let listed = recent.remove(&SEGMENTS).context("its manifest lists no segments")?;
    let (numbers, _) = listed.as_chunks::<8>();
    Ok((
        recent,
        numbers
            .as_chunks()
            .0
            .iter()
            .map(|[name, bytes]| (i64::from_be_bytes(*name), u64::from_be_bytes(*bytes)))
            .collect(),
    ))
}

/// The files that a manifest needs, itself too.
pub(super) async fn paths_of(store: &Store, manifest: i64) -> Result<Vec<String>> {
    let (_, segments) = read_manifest(store, manifest).await?;
    Ok(segments.into_iter().map(|(name, _)| name).chain([manifest]).map(path).collect())
}

/// A manifest's name is odd, and a segment's even.
pub(super) fn manifest_in(name: &str) -> Option<i64> {
    i64::from_str_radix(name.strip_prefix("ledger-")?.strip_suffix(".bin")?, 16).ok().filter(|name| name % 2 == 1)
}

/// A manifest's name has random bits of its own, and above them those of the one that it was made from.
fn name_after(base: i64, random: i64) -> i64 {
    (((base >> 1) & OWN_BITS) << 32) | ((random & OWN_BITS) << 1) | 1
}

/// Those of the `old` manifests that one of the `young` may have replaced. A listing is enough to tell.
pub(super) fn replaced(old: Vec<i64>, young: Vec<i64>) -> impl Iterator<Item = i64> {
    let bases = HashSet::<_>::from_iter(young.into_iter().map(|name| name >> 32));
    old.into_iter().filter(move |name| bases.contains(&((name >> 1) & OWN_BITS)))
}

impl Ledger {
    pub fn pointer(pipeline: &Arc<str>) -> AppId {
        AppId::Source(pipeline.clone(), SourceId::Ledger)
    }

    /// Becomes the one that a table with these positions has. Segments that it has already are not fetched again.
    pub async fn follow(&mut self, store: &Store, pipeline: &Arc<str>, positions: &Positions) -> Result<()> {
        let manifest = positions.get(&Self::pointer(pipeline)).copied().unwrap_or(0);
        if manifest == self.manifest {
            return Ok(());
        }
        let load = async {
            let (recent, listed) =
                if manifest == 0 { Default::default() } else { read_manifest(store, manifest).await? };
            let mut segments = Vec::new();
            for (name, bytes) in listed {
                segments.push(match self.segments.iter().find(|known| known.name == name) {
                    Some(known) => known.clone(),
                    None => Arc::new(Segment::load(store, name, bytes).await?),
                });
            }
            anyhow::Ok(Self { manifest, recent: Arc::new(recent), segments })
        };
        let place = || {
            format!(
                "cannot tell which files have landed in {}; restore its ledger, or use another --name to land all again",
                store.name()
            )
        };
        *self = load.await.with_context(place)?;
        Ok(())
    }

    fn get(&self, id: u128) -> Result<Option<Vec<u8>>> {
        let stored = self.segments.iter().rev().map(|segment| segment.get(id));
        [Ok(self.recent.get(&id).cloned())].into_iter().chain(stored).find_map(Result::transpose).transpose()
    }

    /// How much of an object has landed.
    pub fn object(&self, id: u128) -> Result<i64> {
        Ok(self.get(id)?.and_then(|value| value.try_into().ok()).map_or(0, i64::from_be_bytes))
    }

    pub fn file(&self, file: &FileId) -> Result<Option<FileRecord>> {
        Ok(self.get(FileRecord::id(file))?.and_then(|value| FileRecord::parse(&value)))
    }

    fn sources(&self, segments: usize) -> Vec<Box<dyn Iterator<Item = Result<Record>> + '_>> {
        let recent =
            Box::new(self.recent.iter().map(|(id, value)| Ok((*id, value.clone())))) as Box<dyn Iterator<Item = _>>;
        [recent]
            .into_iter()
            .chain(self.segments.iter().rev().take(segments).map(|it| Box::new(it.all()) as _))
            .collect()
    }

    pub fn for_each_file(&self, mut visit: impl FnMut(FileRecord)) -> Result<()> {
        merged(self.sources(usize::MAX), |_, value| {
            FileRecord::parse(value).into_iter().for_each(&mut visit);
            Ok(())
        })
    }

    /// Whether no other writer has moved these objects' positions.
    pub(super) fn allows(&self, change: &LedgerChange) -> Result<bool> {
        let mut expected = change.objects.iter().filter_map(|(id, expected, _)| Some((*id, (*expected)?)));
        expected.try_fold(true, |holds, (id, expected)| Ok(holds && self.object(id)? == expected))
    }

    /// The next one, uploaded.
    pub(super) async fn changed(&self, store: &Store, change: &LedgerChange) -> Result<Self> {
        let (mut next, name) = (self.clone(), || (store.world.random() >> 1) as i64);
        let recent = Arc::make_mut(&mut next.recent);
        recent.extend(change.objects.iter().map(|(id, _, position)| (*id, position.to_be_bytes().to_vec())));
        for (file, fields) in &change.files {
            let mut record =
                self.file(file)?.unwrap_or(FileRecord { file: file.clone(), numbers: [ABSENT; FILE_FIELDS.len()] });
            for (number, field) in record.numbers.iter_mut().zip(FILE_FIELDS) {
                *number = fields.iter().find(|(own, _)| *own == field).map_or(*number, |(_, new)| *new);
            }
            recent.insert(FileRecord::id(file), record.to_bytes());
        }
        let mut bytes = recent.values().map(|value| value.len() as u64 + 20).sum::<u64>();
        if bytes > MANIFEST_BYTES as u64 {
            // Each segment is more than twice the next, so there are few, and a record is rewritten few times.
            let absorbed = next
                .segments
                .iter()
                .rev()
                .take_while(|it| it.bytes <= 2 * bytes && (bytes += it.bytes, true).1)
                .count();
            let (all, name) = (next.clone(), name() & !1);
            let segment = store.world.compute(move || Segment::merge(name, all.sources(absorbed))).await?;
            segment.upload(store).await?;
            next.segments.truncate(next.segments.len() - absorbed);
            next.segments.push(Arc::new(segment));
            next.recent = Arc::default();
        }
        let (listed, mut out) =
            (next.segments.iter().flat_map(|it| [it.name.to_be_bytes(), it.bytes.to_be_bytes()]), Vec::new());
        segment::write(&mut out, SEGMENTS, &Vec::from_iter(listed).concat())?;
        next.recent.iter().try_for_each(|(id, value)| segment::write(&mut out, *id, value))?;
        next.manifest = name_after(self.manifest, name());
        store.put(&path(next.manifest), out.into()).await.map(|()| next)
    }
}
