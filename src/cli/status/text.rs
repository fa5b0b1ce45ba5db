//! A table's status in words.

use std::time::Duration;

use bytesize::ByteSize;

use super::Status;
use crate::cli::logging::printable;
use crate::cli::report::{command_line, count};
use crate::model::Timestamp;

const SHOWN_POSITIONS: usize = 10;
const BAR: u64 = 30;

/// Such as `3m ago` or `in 2h`.
pub fn relative(time: Timestamp, now: Timestamp) -> String {
    let span = Duration::from_secs(now.since(time).max(time.since(now)).as_secs());
    let span = humantime::format_duration(span).to_string().split(' ').next().unwrap_or_default().to_owned();
    if time > now { format!("in {span}") } else { format!("{span} ago") }
}

/// Each sentence comes after a short name for it.
pub fn advice(status: &Status, now: Timestamp) -> Vec<(&'static str, String)> {
    let (statistics, command) = (&status.statistics, |name| command_line(name, &status.table));
    let can_be_packed = status.can_be_packed;
    let small: u64 = statistics.file_sizes.iter().filter(|class| class.from_mib < 32).map(|class| class.files).sum();
    let options = if status.predates_recipes { ", with the pipeline's options for decoding" } else { "" };
    let mut advice = Vec::new();
    let mut add = |kind, holds: bool, words: String| advice.extend(holds.then_some((kind, words)));
    add(
        "small-files",
        small >= 100 && can_be_packed,
        format!("{small} files are small, which slows readers: {}", command("optimize")),
    );
    add(
        "small-partitions",
        small >= 100 && !can_be_packed,
        format!("{small} files are small and each is alone in its partition: partition a new table more coarsely"),
    );
    add(
        "masked-rows",
        statistics.masked_share >= 0.2,
        format!(
            "{:.0}% of the stored rows are masked: {} --purge",
            statistics.masked_share * 100.0,
            command("optimize")
        ),
    );
    add(
        "large-log",
        statistics.log_bytes > statistics.data_bytes && statistics.log_files >= 100,
        "the log is larger than the data: commit less often, with a longer --flush-interval or batch window".to_owned(),
    );
    add(
        "dead-letters",
        status.dead_letters > 0,
        format!("fix the dead letters' causes, then{options}: {}", command("redrive")),
    );
    add(
        "rescued-values",
        !status.rescued.rescued_by_column.is_empty(),
        format!(
            "give rescued values a type that holds them, or rescued times their --time-unit or --date-order: {} --schema 'COLUMN TYPE'",
            command("rewrite")
        ),
    );
    for database in status.pipelines.values().filter_map(|pipeline| pipeline.database.as_ref()) {
        add(
            "idle-slot",
            database.slot.is_some() && database.lag_seconds > 86_400 && database.tables_to_copy == 0,
            "no change has landed for a day; if the pipeline is not running, its slot retains all WAL since: start it, \
             or run `alluvium detach`"
                .to_owned(),
        );
    }
    for (chore, timing) in &status.upkeep {
        // Compaction is skipped, and not recorded, while there is nothing to pack.
        let is_overdue = timing.next.is_some_and(|next| now.since(next) > Duration::from_secs(86_400));
        add(
            "upkeep-overdue",
            is_overdue && (*chore == "vacuum" || can_be_packed),
            format!("no writer has run {chore} when it was due: {}", command(chore)),
        );
    }
    advice
}

pub fn describe(status: &Status, now: Timestamp) -> String {
    let (statistics, when) = (&status.statistics, |time: Option<Timestamp>, otherwise: &str| {
        time.map_or(otherwise.to_owned(), |time| relative(time, now))
    });
    let rows = statistics.rows.map_or("an unknown number of rows".to_owned(), |rows| count(rows, "row"));
    let key = if status.key.is_empty() { String::new() } else { format!(", one for each {}", status.key.join(", ")) };
    let mut lines = vec![
        format!("{} at version {}: {rows}{key}", status.table, status.version),
        format!("Last row      {}", when(status.last_row, "none lately")),
        format!(
            "Data          {} in {}, {:.1}% masked",
            ByteSize(statistics.data_bytes),
            count(statistics.files, "file"),
            statistics.masked_share * 100.0
        ),
    ];
    for class in &statistics.file_sizes {
        let sizes = class
            .below_mib
            .map_or(format!("{} MiB or more", class.from_mib), |below| format!("{} to {below} MiB", class.from_mib));
        let bar = "#".repeat((class.files * BAR).div_ceil(statistics.files.max(1)) as usize);
        lines.push(format!("  {sizes:>15} {:>7} {bar}", class.files).trim_end().to_owned());
    }
    let share = statistics.log_bytes.saturating_mul(100).checked_div(statistics.data_bytes);
    let share = share.map(|share| format!(", {share}% of the data's size")).unwrap_or_default();
    lines.push(format!(
        "Log           {} in {}{share}",
        ByteSize(statistics.log_bytes),
        count(statistics.log_files, "file")
    ));
    for (chore, timing) in &status.upkeep {
        let next = timing.next.map_or("not scheduled".to_owned(), |next| format!("due {}", relative(next, now)));
        lines.push(format!("Upkeep        {chore}: last done {}, {next}", when(timing.last, "never")));
    }
    for (name, pipeline) in &status.pipelines {
        lines.push(format!("Pipeline      {name}: last commit {}", when(pipeline.last_commit, "long ago")));
        if let Some(database) = &pipeline.database {
            let copying =
                Some(database.tables_to_copy).filter(|due| *due > 0).map(|due| format!(", {due} being copied"));
            lines.push(format!(
                "  {}{}; complete as of {}, at {}",
                count(database.tables as u64, "table"),
                copying.unwrap_or_default(),
                relative(database.complete_as_of, now),
                database.position
            ));
            let wal = database.slot.as_ref().zip(database.retained_wal_bytes);
            lines
                .extend(wal.map(|(slot, bytes)| format!("  the slot {slot} then retained {} of WAL", ByteSize(bytes))));
            let left = database.oplog_left_seconds.map(|seconds| now.after(Duration::from_secs(seconds)));
            lines.extend(
                left.map(|end| format!("  unless it is read on, the position leaves the oplog {}", relative(end, now))),
            );
            lines.extend(database.left_out.iter().map(|(table, why)| format!("  {table} is left out: {why}")));
        }
        for (place, position) in pipeline.positions.iter().take(SHOWN_POSITIONS) {
            let unit = match place.split_once("://") {
                Some(("kafka", _)) => "offset ",
                Some(("kinesis", _)) => "",
                _ => "byte ",
            };
            lines.push(format!("  {place}: {unit}{position}"));
        }
        let more = pipeline.positions.len().saturating_sub(SHOWN_POSITIONS);
        lines.extend((more > 0).then(|| format!("  and {more} more; see --json")));
    }
    lines.push(format!("Dead letters  {}", status.dead_letters));
    lines.extend(status.dead_letters_by_cause.iter().map(|(cause, letters)| format!("  {letters:>7}  {cause}")));
    let rescued = &status.rescued;
    if !rescued.rescued_by_column.is_empty() {
        let extent = if rescued.rescued_is_complete { "" } else { ", in some of the files" };
        lines.push(format!("Rescued       rows by column{extent}"));
        lines.extend(rescued.rescued_by_column.iter().map(|(column, rows)| format!("  {rows:>7}  {column}")));
    }
    lines.extend(status.notices.iter().map(|notice| format!("Notice        {}", notice.message)));
    lines.extend(status.advice.iter().map(|advice| format!("Advice        {advice}")));
    lines.iter().map(|line| printable(line) + "\n").collect()
}
