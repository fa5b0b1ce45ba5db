//! `alluvium detach`.

use anyhow::{Result, bail};
use clap::Args;
use clap::builder::{NonEmptyStringValueParser, OsStringValueParser, TypedValueParser};

use super::session::Session;
use super::source::{Address, PostgresOptions, open_postgres};
use super::{print, report};
use crate::delta::Table;
use crate::sink;
use crate::source::database::{Cursor, Settings};

#[derive(Args)]
pub struct Arguments {
    /// The database, as `ingest` was given it
    #[arg(value_parser = OsStringValueParser::new().try_map(Address::parse))]
    source: Address,

    /// The table or the path with placeholders, as `ingest` was given it
    table: sink::Address,

    /// The pipeline's name
    #[arg(long, default_value = "default", value_parser = NonEmptyStringValueParser::new())]
    name: String,
}

pub async fn run(Arguments { source, table, name }: Arguments) -> Result<()> {
    let Address::Postgres(address) = &source else {
        bail!("only PostgreSQL keeps anything for a pipeline, so there is nothing to detach from this source");
    };
    let session = Session::to_read()?;
    let store = table.root(&session.stores(&table.location, None).await?.0, None)?.0;
    let cursor = Cursor::of(Table::open(store.clone()).await?.positions(), &name.as_str().into());
    let settings = Settings::new(&name, store, session.meter.clone());
    let mut lines =
        open_postgres(address, &PostgresOptions::default(), None, settings, &session).await?.detach(&cursor).await?;
    match (lines.is_empty(), cursor.log) {
        (true, 0) => bail!(
            "the database has no slot or publication for the pipeline {name:?} into {}; check the path and --name",
            report::quoted(&table.to_string())
        ),
        (true, _) => lines.push("Nothing was left to remove.".to_owned()),
        _ => lines.push("The tables keep their rows. To mirror into them again, pass --resync '*'.".to_owned()),
    }
    print(lines.join("\n") + "\n").map(drop)
}
