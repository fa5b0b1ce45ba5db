//! `alluvium plan`.

use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use serde::Serialize;

use super::logging::printable;
use super::print;
use super::values::{duration, prices, size};
use crate::meter::Prices;
use crate::meter::planner::{ASSUMPTIONS, DATABASE_ASSUMPTIONS, Way, Workload};

/// The chart runs from a hundredth of a message a second, over eight powers of ten.
const FIRST_POWER: i32 = -2;
const POWERS: i32 = 8;
const COLUMNS_A_POWER: i32 = 7;
/// The rate at which the cheapest way changes is found this many times more finely than it is drawn.
const STEPS_A_COLUMN: i32 = 20;

#[derive(Args)]
pub struct Arguments {
    /// Messages a second, or for a period, as in 50M/day
    #[arg(long, value_name = "N", value_parser = rate)]
    rate: f64,

    /// The size of a message
    #[arg(long, value_parser = size)]
    size: usize,

    /// How soon a message must be in the table
    #[arg(long, value_name = "DURATION", value_parser = freshness)]
    freshness: Duration,

    /// Plan the mirror of a database. The rate and the size are then of its changed rows
    #[arg(long)]
    database: bool,

    /// How many of its tables change [default: 1]
    #[arg(long, value_name = "N", requires = "database")]
    tables: Option<NonZeroU32>,
    /// A file that overrides the built-in prices
    #[arg(long, value_name = "FILE", value_parser = prices)]
    prices: Option<Prices>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn rate(text: &str) -> Result<f64, String> {
    let (count, period) = text.split_once('/').map_or((text, "s"), |(count, period)| (count, period.trim()));
    let seconds = humantime::parse_duration(&format!("1{}", period.to_lowercase())).map(|it| it.as_secs_f64());
    let count = count.trim().replace('_', "");
    let (digits, scale) = [("k", 1e3), ("m", 1e6), ("b", 1e9), ("g", 1e9)]
        .into_iter()
        .find_map(|(suffix, scale)| Some((count.to_lowercase().strip_suffix(suffix)?.to_owned(), scale)))
        .unwrap_or((count, 1.0));
    let rate = digits.trim().parse::<f64>().ok().zip(seconds.ok()).map(|(count, seconds)| count * scale / seconds);
    rate.filter(|rate| (1e-6..=1e9).contains(rate))
        .ok_or_else(|| "write messages a second, such as 0.5 or 2000, or for a period, such as 50M/day".to_owned())
}

fn freshness(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|time| time.as_secs() >= 1)
        .ok_or_else(|| "a commit takes a good part of a second, so the least is 1s".to_owned())
}

#[derive(Serialize)]
struct Plan {
    ways: Vec<Way>,
    cheapest: &'static str,
    cheapest_by_rate: Vec<Stretch>,
    #[serde(skip_serializing_if = "Option::is_none")]
    send_message_batch_saves_usd: Option<f64>,
    assumptions: &'static [&'static str],
    prices: Prices,
}

#[derive(Serialize)]
struct Stretch {
    from_rate: f64,
    way: &'static str,
}

fn cheapest(ways: Vec<Way>) -> &'static str {
    ways.into_iter().filter(|way| way.is_possible).min_by(|a, b| a.usd.total_cmp(&b.usd)).map_or("", |way| way.name)
}

pub fn run(arguments: Arguments) -> Result<()> {
    let prices = arguments.prices.unwrap_or_default();
    let workload =
        Workload { rate: arguments.rate, bytes: arguments.size as f64, freshness: arguments.freshness.as_secs_f64() };
    let tables = arguments.database.then(|| arguments.tables.map_or(1.0, |tables| tables.get().into()));
    let ways = |workload: Workload| match tables {
        Some(tables) => workload.ways_to_mirror(tables, &prices),
        None => workload.ways(&prices).into(),
    };
    let at_step = |step: i32| {
        let rate = 10f64.powf(f64::from(FIRST_POWER) + f64::from(step) / f64::from(COLUMNS_A_POWER * STEPS_A_COLUMN));
        Stretch {
            from_rate: format!("{rate:.1e}").parse().unwrap_or(rate),
            way: cheapest(ways(Workload { rate, ..workload })),
        }
    };
    let mut stretches: Vec<_> = (0..=POWERS * COLUMNS_A_POWER * STEPS_A_COLUMN).map(at_step).collect();
    let columns: Vec<_> = stretches.iter().step_by(STEPS_A_COLUMN as usize).map(|stretch| stretch.way).collect();
    stretches.dedup_by_key(|stretch| stretch.way);
    let plan = Plan {
        ways: ways(workload),
        cheapest: cheapest(ways(workload)),
        cheapest_by_rate: stretches,
        send_message_batch_saves_usd: tables.is_none().then(|| workload.batching_saves(&prices)),
        assumptions: if tables.is_some() { &DATABASE_ASSUMPTIONS } else { &ASSUMPTIONS },
        prices,
    };
    if arguments.json {
        return print(serde_json::to_string(&plan)? + "\n").map(drop);
    }

    let (size, freshness) = (ByteSize(arguments.size as u64), humantime::format_duration(arguments.freshness));
    let unit = if tables.is_some() { "changes" } else { "messages" };
    let width = plan.ways.iter().map(|way| way.name.len() + 2).max().unwrap_or(0);
    let mut lines = vec![format!(
        "{} {unit} a second of {size}, in the table within {freshness}. Dollars a month:",
        format!("{:.3e}", arguments.rate)
            .parse()
            .ok()
            .filter(|_| arguments.rate.fract() > 0.0)
            .unwrap_or(arguments.rate)
    )];
    for way in &plan.ways {
        let verdict = if way.name == plan.cheapest {
            "  the cheapest"
        } else if way.is_possible {
            ""
        } else {
            "  not possible"
        };
        lines.push(format!("\n{:26}{:>12.2}{verdict}", way.name, way.usd));
        lines.extend(way.lines.iter().map(|line| format!("  {:24}{:>12.2}", line.item, line.usd)));
        if way.alluvium_usd > 0.0 && way.alluvium_usd < way.usd {
            let shares = [("Alluvium's share", way.alluvium_usd), ("The producers' share", way.usd - way.alluvium_usd)];
            lines.extend(shares.map(|(share, usd)| format!("  {share:24}{usd:>12.2}")));
        }
        let settings: Vec<_> = way.settings.iter().map(|(setting, value)| format!("{setting} {value}")).collect();
        lines.extend((!settings.is_empty()).then(|| format!("  Use: {}", settings.join(", "))));
        lines.extend(way.warnings.iter().map(|warning| format!("  Warning: {warning}")));
    }
    let saving = |usd| format!("\nProducers that use SendMessageBatch save ${usd:.2} a month on SQS.");
    lines.extend(plan.send_message_batch_saves_usd.map(saving));
    lines.push(format!("\nThe cheapest at each rate, in {unit} a second:"));
    for way in &plan.ways {
        lines.push(format!(
            "  {:width$}{}",
            way.name,
            columns.iter().map(|name| if *name == way.name { '#' } else { '.' }).collect::<String>()
        ));
    }
    let axis = ["0.01", "0.1", "1", "10", "100", "1k", "10k", "100k", "1M"]
        .map(|label| format!("{label:width$}", width = COLUMNS_A_POWER as usize));
    lines.push(format!("  {:width$}{}", "", axis.concat().trim_end()));
    lines.extend(
        plan.cheapest_by_rate
            .iter()
            .skip(1)
            .map(|stretch| format!("  from {} a second: {}", stretch.from_rate, stretch.way)),
    );
    lines.push(format!("\nAssumed:\n  Prices: {}. --prices overrides them.", printable(&plan.prices.list)));
    lines.extend(plan.assumptions.iter().map(|assumption| format!("  {assumption}")));
    print(lines.join("\n") + "\n").map(drop)
}
