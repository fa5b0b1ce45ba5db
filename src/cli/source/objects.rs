//! Opening objects on S3 as a source.

use std::sync::Arc;

use anyhow::Result;

use crate::cli::{PipelineOptions, Session};
use crate::delta::{Cache, Location, Storage};
use crate::pipeline::Config;
use crate::sink::Address;
use crate::source::file::Glob;
use crate::source::file::objects::Settings;

/// For objects that are announced. They are read as `role`, if one is given.
pub async fn object_settings(
    table: &Address,
    options: &PipelineOptions,
    config: &Config,
    role: Option<&str>,
    session: &Session,
) -> Result<Settings> {
    let mut aws = session.aws().await.clone();
    if role.is_some() {
        aws.sdk = crate::source::aws::configure(&aws.sdk, None, role).await?;
    }
    let storage = Arc::new(Storage::new(Some(aws), session.meter.clone(), session.world.clone()));
    let place = |address: &Address| {
        let folders = address.template.as_ref().map(|template| Glob::new(&template.wildcards()));
        (address.location.to_string().trim_end_matches('/').to_owned(), folders)
    };
    let letters = options.dead_letters.clone().map(|location| Address { location, template: None });
    let histories =
        config.selection.options.iter().map(|(_, own)| &**own).chain([&config.table]).flat_map(|own| &own.history);
    Ok(Settings {
        pipeline: config.table.name.as_str().into(),
        reading: options.reading(),
        buckets: storage.open(&Location::Folder(".".into())).await?,
        table: table.root(&session.stores(&table.location, None).await?.0, None)?.0,
        own: histories.chain([table]).chain(&letters).map(place).collect(),
        prefix: None,
        is_announced: true,
        is_redrive: false,
        period: None,
        cache: Arc::new(Cache::new(config.memory.0)),
        meter: session.meter.clone(),
    })
}
