//! Sorts rows into partitions, and spells partition values for the log and for paths.

use std::io::Write;

use anyhow::{Result, bail};
use arrow_array::cast::AsArray;
use arrow_array::types::TimestampMicrosecondType;
use arrow_array::{Array, RecordBatch};
use arrow_cast::display::{ArrayFormatter, FormatOptions};
use arrow_schema::DataType;
use foldhash::HashMap;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use crate::delta::Definition;
use crate::delta::log::actions::Properties;

/// Bytes that UTF-8 never has.
const END: u8 = 0xFE;
const NULL: u8 = 0xFF;

const ESCAPED_IN_FOLDER: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
/// Readers take values from the log, so a long one can be cut to fit a file system's limit.
const FOLDER_NAME_BYTES: usize = 160;

/// A partition's values, each ended by [`END`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Key(Vec<u8>);

impl std::borrow::Borrow<[u8]> for Key {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

/// Rows without their partition columns, and which of them go where.
pub struct Split {
    pub(super) rows: RecordBatch,
    /// Empty for a table without partitions.
    pub(super) groups: Vec<(Key, Vec<u32>)>,
}

impl Split {
    pub fn new(rows: RecordBatch, definition: &Definition) -> Result<Self> {
        let indices = definition.partition_indices();
        if indices.is_empty() {
            return Ok(Self { rows: definition.stored_of(&rows)?, groups: Vec::new() });
        }
        let spellers = indices.iter().map(|index| speller(rows.column(*index))).collect::<Result<Vec<_>>>()?;
        let (mut groups, mut found) = (Vec::new(), HashMap::<Key, usize>::default());
        let mut key = Vec::new();
        for row in 0..rows.num_rows() {
            key.clear();
            for (index, spell) in indices.iter().zip(&spellers) {
                if rows.column(*index).is_null(row) {
                    key.push(NULL)
                } else {
                    spell(row, &mut key)?
                }
                key.push(END);
            }
            let group = found.get(&key[..]).copied().unwrap_or_else(|| {
                found.insert(Key(key.clone()), groups.len());
                groups.push((Key(key.clone()), Vec::new()));
                groups.len() - 1
            });
            groups[group].1.push(row as u32);
        }

        Ok(Self { rows: definition.stored_of(&rows)?, groups })
    }
}

type Speller<'a> = Box<dyn Fn(usize, &mut Vec<u8>) -> Result<()> + 'a>;

fn speller(values: &dyn Array) -> Result<Speller<'_>> {
    Ok(match values.data_type() {
        DataType::Utf8 => Box::new(|row, out| Ok(out.write_all(values.as_string::<i32>().value(row).as_bytes())?)),
        DataType::Binary => Box::new(|row, out| Ok(out.write_all(values.as_binary::<i32>().value(row))?)),
        DataType::Timestamp(_, zone) => {
            // Without the Z, Spark would read the value in its session's zone.
            let format = if zone.is_some() { "%Y-%m-%dT%H:%M:%S%.6fZ" } else { "%Y-%m-%d %H:%M:%S%.6f" };
            Box::new(move |row, out| match values.as_primitive::<TimestampMicrosecondType>().value_as_datetime(row) {
                Some(time) => Ok(write!(out, "{}", time.format(format))?),
                None => bail!("a partition's time is out of range"),
            })
        }
        DataType::Float32 | DataType::Float64 => {
            let formatter = ArrayFormatter::try_new(values, &FormatOptions::new())?;
            Box::new(move |row, out| {
                Ok(out.write_all(formatter.value(row).to_string().replace("inf", "Infinity").as_bytes())?)
            })
        }
        _ => {
            let formatter = ArrayFormatter::try_new(values, &FormatOptions::new())?;
            Box::new(move |row, out| Ok(write!(out, "{}", formatter.value(row))?))
        }
    })
}

impl Key {
    /// The values for the log, and the folder, with a final slash if there is one.
    pub fn describe(&self, definition: &Definition) -> (Properties, String) {
        let (mut values, mut folder) = (Properties::new(), String::new());
        for (index, value) in definition.partition_indices().into_iter().zip(self.0.split(|byte| *byte == END)) {
            let name = definition.physical_name(&definition.columns[index]);
            let value = (value != [NULL]).then(|| String::from_utf8_lossy(value).into_owned());
            let text = value.as_deref().unwrap_or("__HIVE_DEFAULT_PARTITION__");
            folder += &format!("{}={}/", escape(name, FOLDER_NAME_BYTES / 2), escape(text, FOLDER_NAME_BYTES));
            values.insert(name.to_owned(), value);
        }
        (values, folder)
    }
}

fn escape(text: &str, limit: usize) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        let piece = percent_encode(character.encode_utf8(&mut [0; 4]).as_bytes(), ESCAPED_IN_FOLDER).to_string();
        if escaped.len() + piece.len() > limit {
            break;
        }
        escaped += &piece;
    }
    escaped
}
