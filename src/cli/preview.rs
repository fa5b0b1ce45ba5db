//! `--dry-run`: reads a sample of a source, and puts what would land in words.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio_util::sync::CancellationToken;

use super::args::Ingest;
use super::logging::printable;
use super::report::count;
use super::session::Session;
use super::show::{cells, grid};
use crate::format::OnBadRecord;
use crate::model::Column;
use crate::pipeline::Config;
use crate::runtime::World;
use crate::sink::{Sample, notices};

const MESSAGES: usize = 1000;
/// How long after its first message a sample ends.
const WAIT: Duration = Duration::from_secs(3);
const SHOWN_ROWS: usize = 5;

/// The source must have been told to give only a sample.
pub async fn run(arguments: &Ingest, mut config: Config, session: &Session, stop: CancellationToken) -> Result<String> {
    (config.flush.messages, config.flush.interval) = (Some(MESSAGES), WAIT);
    Arc::make_mut(&mut config.table.decode).on_bad_record = OnBadRecord::Keep;
    let tally = arguments.open(config, session, stop).await?.preview().await?;
    session.meter.landed(tally.counts);
    let (counts, mut words) = (tally.counts, String::new());
    for sample in tally.samples.iter().filter(|sample| !sample.definition.is_blank()) {
        words += &describe(sample, &session.world)?;
    }
    let remarks = tally.remarks.iter().map(|remark| remark.words(&arguments.table.to_string()));
    let letters = tally.letters.iter().map(|letter| format!("Dead letter: {letter}"));
    words.extend(remarks.chain(letters).map(|line| printable(&line) + "\n"));
    words += &match counts.messages {
        0 => "The source has nothing new. ".to_owned(),
        _ => format!(
            "Of a sample of {}, {} would land: {} filtered out, {}, {} with values in _rescued_data. ",
            count(counts.messages, "message"),
            count(counts.rows, "row"),
            counts.filtered,
            count(counts.dead_letters, "dead letter"),
            counts.rescued
        ),
    };
    Ok(words + "Nothing was written or acknowledged.\n")
}

fn describe(Sample { table, is_new, waits, definition, rows }: &Sample, world: &World) -> Result<String> {
    let foreseen = definition.awaits_rewrite().then(|| definition.foresee(rows, world)).flatten();
    let (changes, definition, rows) = &foreseen.unwrap_or_else(|| (Vec::new(), definition.clone(), rows.clone()));
    let (total, state) = (rows.iter().map(|rows| rows.num_rows() as u64).sum(), if *is_new { " (new)" } else { "" });
    let mut lines = vec![format!("{table}{state} would get {}", count(total, "row"))];
    let typed = |column: &Column| format!("{} {}", column.name, column.kind);
    let partitions = definition.partitions.iter().map(|partition| match &partition.derivation {
        Some(from) => {
            format!("{}={}({})", partition.column, format!("{:?}", from.part).to_lowercase(), from.of.join("."))
        }
        None => partition.column.clone(),
    });
    for (title, values) in [
        ("Columns", Vec::from_iter(definition.columns.iter().map(typed))),
        ("Partitions", partitions.collect()),
        ("Key", definition.keying.key.clone()),
        ("Rewrite", changes.clone()),
    ] {
        lines.extend((!values.is_empty()).then(|| format!("{title:<12}{}", values.join(", "))));
    }
    lines.extend(waits.then(|| {
        "A real run would rewrite the table first, and land the dead letters below that ask for that.".to_owned()
    }));
    lines.extend(notices(definition, table).into_iter().map(|notice| format!("Notice      {}", notice.message)));
    let mut grid = grid(&definition.columns);
    for rows in rows {
        grid.add_rows(cells(&rows.slice(0, rows.num_rows().min(SHOWN_ROWS - grid.row_count())))?);
    }
    let text: String = lines.iter().map(|line| printable(line) + "\n").collect();
    Ok(if total == 0 { text + "\n" } else { format!("{text}\n{}\n\n", grid.trim_fmt()) })
}
