//! Gathers rows that need nothing from their table. They become Parquet as they come.
//!
//! All of a flush's files have one schema. When a batch turns out to change it, the rest of the flush is shown to
//! inference and then the flush is decoded again, so a steady stream is read only once.

use std::sync::Arc;

use anyhow::Result;

use crate::delta::{Definition, FileWriter, Split};
use crate::format::{BATCH_CELLS, Certainty, Decoded, Options, Retry, decode_rows, infer_schema};
use crate::meter::Counts;
use crate::model::{Batch, Column, DeadLetter};
use crate::runtime::World;
use crate::schema::Target;
use crate::sink::{Appended, Tables, Tally};

/// A flush with many letters ends early, since each is copied several times on its way to their table.
const LETTER_COPIES: usize = 8;

pub struct Appender {
    plan: Plan,
    /// The plan's, with what inference has added since.
    pub target: Target,
    pub rows: Appended,
    letter_bytes: usize,
    world: World,
}

/// What worker threads need to make rows of a batch.
#[derive(Clone)]
pub struct Plan {
    options: Arc<Options>,
    target: Arc<Target>,
    definition: Arc<Definition>,
}

pub type Rows = Box<(Decoded, Split)>;

impl Plan {
    pub fn decode(&self, batch: &Batch, certainty: Certainty) -> Result<Result<Rows, Retry>> {
        Ok(match decode_rows(batch, &self.options, &self.target, certainty)? {
            Ok(decoded) => {
                let split = Split::new(decoded.rows.clone(), &self.definition)?;
                Ok(Box::new((decoded, split)))
            }
            Err(retry) => Err(retry),
        })
    }
}

impl Appender {
    /// For the root, taken to have the definition `basis`.
    pub fn new(tables: &Tables, basis: Option<Arc<Definition>>, target: Target, parquet_bytes: usize) -> Result<Self> {
        let (store, options) = (tables.root().store(), tables.options().decode.clone());
        let definition = definition_for(basis.as_ref(), &target, &store.world)?;
        let files =
            FileWriter::new(store.clone(), definition.clone(), tables.budgets().writer_limits(parquet_bytes, 1));
        let plan = Plan { options, target: Arc::new(target.clone()), definition: definition.clone() };
        let rows = Appended { basis, definition, files, tally: Tally::default() };
        Ok(Self { plan, target, rows, letter_bytes: 0, world: store.world.clone() })
    }

    pub fn plan(&self) -> Plan {
        self.plan.clone()
    }

    pub fn batch_messages(&self) -> usize {
        (BATCH_CELLS / 2 / self.target.columns.iter().map(Column::leaves).sum::<usize>().max(1)).max(1)
    }

    pub fn memory(&self) -> usize {
        self.rows.files.memory() + self.letter_bytes * LETTER_COPIES
    }

    /// Grows the target as the batch asks. If that leaves the columns as they were, gives the batch decoded again.
    pub async fn retry(&mut self, batch: &Batch, retry: Retry) -> Result<Option<Result<Rows, Retry>>> {
        if matches!(retry, Retry::AddRescueColumn) {
            self.target.add_rescue_column()?
        } else {
            self.infer(batch.clone()).await?
        }
        if self.target.columns != self.plan.target.columns {
            return Ok(None);
        }
        let (plan, batch) = (self.plan(), batch.clone());
        self.world.compute(move || plan.decode(&batch, Certainty::Inferred)).await.map(Some)
    }

    pub async fn infer(&mut self, batch: Batch) -> Result<()> {
        let (mut target, options) = (self.target.clone(), self.plan.options.clone());
        let infer = move || {
            infer_schema(&batch, &options, &mut target);
            Ok(target)
        };
        self.target = self.world.compute(infer).await?;
        Ok(())
    }

    pub async fn push(&mut self, rows: Rows) -> Result<()> {
        let ((decoded, split), tally) = (*rows, &mut self.rows.tally);
        let (rows, rescued, dead_letters) =
            (decoded.rows.num_rows() as u64, decoded.rescued as u64, decoded.letters.len() as u64);
        tally.counts +=
            Counts { filtered: decoded.filtered as u64, rows, taken: rows, rescued, dead_letters, ..Counts::default() };
        self.letter_bytes += decoded.letters.iter().map(DeadLetter::memory).sum::<usize>();
        tally.letters.extend(decoded.letters);
        tally.remarks.extend(decoded.remarks);
        self.rows.files.push(split).await
    }

    /// Settles the columns of a new table, now that its first flush has been seen. False if the rows must be decoded
    /// again.
    pub fn complete(&mut self) -> Result<bool> {
        let Appended { basis, definition, tally: Tally { counts, .. }, .. } = &mut self.rows;
        if basis.as_ref().is_some_and(|basis| !basis.is_blank()) {
            return Ok(true);
        }
        if counts.rows + counts.dead_letters == 0 {
            *definition = Definition::or_blank(basis.as_ref(), &self.target.columns, &self.world)?;
        } else if self.target.complete(counts.rows)? {
            *definition = definition_for(basis.as_ref(), &self.target, &self.world)?;
            return Ok(counts.rows == 0);
        }
        Ok(true)
    }
}

fn definition_for(basis: Option<&Arc<Definition>>, target: &Target, world: &World) -> Result<Arc<Definition>> {
    let mut seen = target.partitions.clone();
    seen.retain(|partition| Column::find(&target.columns, &partition.column).is_some());
    Definition::grown(basis, &target.columns, &seen, world)
}
