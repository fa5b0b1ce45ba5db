//! What the fuzzer drives. Each target takes any bytes, and panics only if Alluvium is at fault.
//!
//! Where a target has several sets of options, its input's first byte chooses one.

#![allow(clippy::unwrap_used, clippy::panic)]

mod avro;
mod aws;
mod changes;
mod events;
mod files;
mod harness;
mod log;
mod messages;
mod notifications;
mod postgres;
mod settings;
mod tabular;

use std::path::Path;

type Inputs = fn() -> Vec<Vec<u8>>;

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    seeds: Inputs,
    /// Short inputs that claim or unpack to far more than the fuzzer's cap on memory.
    bombs: Inputs,
}

pub const TARGETS: [Target; 12] = [
    Target { name: "messages", run: messages::run, seeds: messages::seeds, bombs: messages::bombs },
    Target { name: "files", run: files::run, seeds: files::seeds, bombs: files::bombs },
    Target { name: "changes", run: changes::run, seeds: changes::seeds, bombs: changes::bombs },
    Target { name: "avro", run: avro::run, seeds: avro::seeds, bombs: avro::bombs },
    Target { name: "csv", run: tabular::run_csv, seeds: tabular::csv_seeds, bombs: Vec::new },
    Target { name: "parquet", run: tabular::run_parquet, seeds: tabular::parquet_seeds, bombs: Vec::new },
    Target { name: "notifications", run: notifications::run, seeds: notifications::seeds, bombs: Vec::new },
    Target { name: "aws", run: aws::run, seeds: aws::seeds, bombs: Vec::new },
    Target { name: "postgres", run: postgres::run, seeds: postgres::seeds, bombs: Vec::new },
    Target { name: "events", run: events::run, seeds: events::seeds, bombs: Vec::new },
    Target { name: "log", run: log::run, seeds: log::seeds, bombs: Vec::new },
    Target { name: "settings", run: settings::run, seeds: settings::seeds, bombs: Vec::new },
];

impl Target {
    pub fn write_seeds(&self, folder: &Path) {
        for (kind, inputs) in [("corpus", self.seeds), ("bombs", self.bombs)] {
            for (index, input) in inputs().into_iter().enumerate() {
                std::fs::write(folder.join(format!("{kind}/seed-{index}")), input).unwrap();
            }
        }
    }
}

#[test]
fn no_target_fails_on_its_seeds_or_on_what_the_fuzzer_has_found() {
    for target in TARGETS {
        let found = harness::files_under(&format!("fuzz/found/{}", target.name)).into_iter().map(|(_, input)| input);
        (target.seeds)().into_iter().chain(found).for_each(|input| (target.run)(&input));
    }
}
