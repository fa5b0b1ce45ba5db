//! Deletion vectors: which of a file's rows no longer count.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use arrow_array::{BooleanArray, RecordBatch};
use futures::{StreamExt, TryStreamExt, stream};
use roaring::RoaringTreemap;
use serde_json::value::{RawValue, to_raw_value};

use super::log::actions::{Add, DeletionVector, object_path};
use super::store::Store;

/// Opens a bitmap in Roaring's portable 64-bit form.
const MAGIC: [u8; 4] = 1_681_511_377u32.to_le_bytes();
const FILE_VERSION: u8 = 1;
const PARALLEL_READS: usize = 16;

impl DeletionVector {
    /// The file that holds the vector, unless it is in the log itself.
    pub fn file(&self) -> Result<Option<String>> {
        let text = &self.path_or_inline_dv;
        match self.storage_type.as_str() {
            "i" => Ok(None),
            "p" => Ok(Some(object_path(text))),
            "u" => {
                let (folder, id) =
                    text.split_at_checked(text.len().saturating_sub(20)).context("its name is not Z85")?;
                let name = format!("deletion_vector_{}.bin", uuid::Uuid::from_slice(&z85::decode(id)?)?);
                Ok(Some(if folder.is_empty() { name } else { format!("{folder}/{name}") }))
            }
            other => bail!("its storage type {other:?} is unknown"),
        }
    }

    /// Where the bitmap and its checksum are in the file. The size comes before them.
    fn range(&self) -> Range<u64> {
        let start = u64::from(self.offset.unwrap_or(1)) + 4;
        start..start + u64::from(self.size_in_bytes) + 4
    }
}

/// Each file's masked rows. Vectors that share a file share a request.
pub async fn load_all(store: &Store, files: impl IntoIterator<Item = &Add>) -> Result<Vec<RoaringTreemap>> {
    let (mut masks, mut stored) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for file in files {
        let mut mask = RoaringTreemap::new();
        if let Some(vector) = &file.deletion_vector {
            let damaged = || format!("cannot read the deletion vector of {}/{}", store.name(), file.path);
            match vector.file().with_context(damaged)? {
                Some(path) => stored.entry(path).or_default().push((masks.len(), vector.range())),
                None => mask = inline(vector).with_context(damaged)?,
            }
        }
        masks.push(mask);
    }
    let read = |(path, vectors): (String, Vec<(usize, Range<u64>)>)| async move {
        let (indices, ranges): (Vec<_>, Vec<_>) = vectors.into_iter().unzip();
        let found = store.read_ranges(&path, &ranges, 1 << 20).await?;
        let found = found.iter().map(|stored| checked(stored)).collect::<Result<Vec<_>>>();
        let found = found.with_context(|| format!("the deletion vectors in {}/{path} are damaged", store.name()))?;
        anyhow::Ok(indices.into_iter().zip(found))
    };
    let mut reads = stream::iter(stored).map(read).buffered(PARALLEL_READS);
    while let Some(found) = reads.try_next().await? {
        found.for_each(|(index, mask)| masks[index] = mask);
    }
    Ok(masks)
}

/// Uploads one file with a vector for each data file, which comes with its number of rows. Gives
/// the actions that add the data files with them.
pub async fn write(store: &Store, files: Vec<(Add, u64, RoaringTreemap)>) -> Result<Vec<Add>> {
    let (id, mut bytes, mut adds) = (store.world.uuid(), vec![FILE_VERSION], Vec::new());
    for (file, rows, mask) in files {
        let mut bitmap = MAGIC.to_vec();
        mask.serialize_into(&mut bitmap)?;
        let vector = DeletionVector {
            storage_type: "u".to_owned(),
            path_or_inline_dv: z85::encode(id.as_bytes()),
            offset: Some(bytes.len().try_into()?),
            size_in_bytes: bitmap.len().try_into()?,
            cardinality: mask.len(),
        };
        bytes.extend(vector.size_in_bytes.to_be_bytes());
        bytes.extend(&bitmap);
        bytes.extend(crc32fast::hash(&bitmap).to_be_bytes());
        // Numbers stay as text, since a decimal's bounds may not survive a double.
        let stats = file.stats.as_deref().and_then(|stats| serde_json::from_str(stats).ok());
        let mut stats: BTreeMap<String, Box<RawValue>> = stats.unwrap_or_default();
        stats.insert("numRecords".to_owned(), to_raw_value(&rows)?);
        stats.insert("tightBounds".to_owned(), to_raw_value(&false)?);
        adds.push(Add {
            deletion_vector: Some(vector),
            stats: Some(serde_json::to_string(&stats)?),
            data_change: true,
            ..file
        });
    }
    if !adds.is_empty() {
        store.put(&format!("deletion_vector_{id}.bin"), bytes.into()).await?;
    }
    Ok(adds)
}

/// Rows, of which the first has this number in its file, less the masked ones.
pub fn apply(rows: RecordBatch, first: u64, mask: &RoaringTreemap) -> Result<RecordBatch> {
    if mask.is_empty() {
        return Ok(rows);
    }
    let live: BooleanArray = (first..).take(rows.num_rows()).map(|row| Some(!mask.contains(row))).collect();
    Ok(arrow_select::filter::filter_record_batch(&rows, &live)?)
}

fn inline(vector: &DeletionVector) -> Result<RoaringTreemap> {
    parse(z85::decode(&vector.path_or_inline_dv)?.get(..vector.size_in_bytes as usize).context("it is cut short")?)
}

fn checked(stored: &[u8]) -> Result<RoaringTreemap> {
    let (bitmap, checksum) = stored.split_last_chunk::<4>().context("one is cut short")?;
    ensure!(*checksum == crc32fast::hash(bitmap).to_be_bytes(), "a checksum is wrong");
    parse(bitmap)
}

fn parse(bytes: &[u8]) -> Result<RoaringTreemap> {
    Ok(RoaringTreemap::deserialize_from(bytes.strip_prefix(&MAGIC).context("it is not a Roaring bitmap")?)?)
}
