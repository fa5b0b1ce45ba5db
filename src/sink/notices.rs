//! What is amiss in a table until somebody cures it. The log, `status` and a metric all say it from the table's
//! definition.

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use super::writer::TableWriter;
use crate::delta::Definition;
use crate::meter::Meter;
use crate::model::{Column, Hint, shell_word};

/// How often a table that has a notice is looked at for its cure.
pub const BETWEEN_LOOKS: Duration = Duration::from_secs(60);
const REWRITE: &str = "rewrite";

#[derive(Serialize)]
pub struct Notice {
    pub kind: &'static str,
    pub message: String,
}

pub fn notices(definition: &Definition, table: &str) -> Vec<Notice> {
    let (mut notices, rewrite) = (Vec::new(), format!("alluvium rewrite {}", shell_word(table)));
    let mut add = |kind, message| notices.push(Notice { kind, message });
    for (path, column) in
        Column::paths(&definition.columns).into_iter().filter(|(_, column)| column.notes.awaits_rewrite())
    {
        let want = match (&column.notes.wanted_type, &column.notes.wanted_name) {
            (Some(kind), _) => format!("to become {kind}, and values that need that are in _rescued_data"),
            (_, Some(name)) => format!("to be named {name:?}"),
            _ => "for its values in _rescued_data".to_owned(),
        };
        add(REWRITE, format!("{path:?} waits {want}; if no pipeline sees to that, run: {rewrite}"));
    }
    for old in definition.columns.iter().filter(|column| column.notes.is_gone && column.notes.wanted_name.is_none()) {
        let successor = old.notes.successor.as_ref().and_then(|name| Column::named(&definition.columns, name));
        let Some(Column { name: new, .. }) = successor else { continue };
        add(
            "renamed-column",
            format!(
                "the database's rows lost {:?} as they gained {new:?}, which is null in the older rows; if it was \
                 renamed, run: {rewrite} --rename {}; if it was removed: {rewrite} --drop {}",
                old.name,
                shell_word(&format!("{}={new}", old.name)),
                shell_word(&old.name)
            ),
        );
    }
    for hint in &definition.keying.hints {
        match hint {
            Hint::AddedDefault { column, .. } if Column::find(&definition.columns, column).is_none() => {}
            Hint::AddedDefault { column, .. } => add(
                "added-default",
                format!(
                    "the database added {column:?} with a default and sent no events for that, so it is null in the \
                     older rows; have Debezium snapshot the table again"
                ),
            ),
            Hint::DroppedTable { .. } => add(
                "dropped-table",
                "its database table was dropped, and rows from before that are still here; if it has been made again, \
                 have Debezium snapshot it, and run with --snapshots replace"
                    .to_owned(),
            ),
            Hint::StaleRows { .. } => add(
                "stale-rows",
                "a snapshot has ended without some of its rows, so the database may have deleted them; unless the \
                 snapshot was filtered, run with --snapshots replace to remove them"
                    .to_owned(),
            ),
            Hint::PartitionedParent { partition } => add(
                "partitioned-parent",
                format!(
                    "it has had only a snapshot, and changes are going to {partition}, which looks like its partition; \
                     set publish.via.partition.root=true for the connector and its publication, and snapshot it again"
                ),
            ),
        }
    }
    notices
}

impl TableWriter {
    /// Logs the notices that are new, and has the metric count all.
    pub(super) async fn tell_notices(&mut self, meter: &Meter) -> Result<()> {
        let now = self.table.world().now();
        if self.next_look.take_if(|due| *due <= now).is_some() {
            self.table.refresh().await?;
        }
        let Some(definition) = self.table.definition().cloned() else { return Ok(()) };
        if self.told.as_ref().is_none_or(|(told, _)| !std::sync::Arc::ptr_eq(told, &definition)) {
            let (name, found) = (self.table.name().to_owned(), notices(&definition, self.table.name()));
            meter.update(|health| {
                let kinds = &mut health.tables.entry(name.clone()).or_default().notices;
                kinds.values_mut().for_each(|count| *count = 0);
                found.iter().for_each(|notice| *kinds.entry(notice.kind).or_default() += 1);
            });
            self.told = Some((definition, !found.is_empty()));
            for Notice { kind, message } in found {
                if kind != REWRITE || !self.rewrites {
                    self.warn(format!("{name}: {message}"));
                }
            }
        }
        let has_any = self.told.as_ref().is_some_and(|(_, has_any)| *has_any);
        self.next_look = has_any.then(|| self.next_look.unwrap_or(now.after(BETWEEN_LOOKS)));
        Ok(())
    }
}
