//! Finds objects by listing their prefix, once or again and again.

use std::time::Duration;

use anyhow::{Result, bail};
use futures::channel::mpsc;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, SinkExt, StreamExt};

use super::fetch::Fetched;
use super::notification::Named;
use super::reader::Item;
use super::{Prefix, Settings, under};
use crate::delta::{Store, StoredObject};

/// S3 gives this many for one request.
const PAGE: u64 = 1000;
const MONTH: Duration = Duration::from_secs(730 * 3600);
const MOST_FAILURES: u32 = 5;

fn item(
    prefix: &Prefix,
    StoredObject { path, size, modified, tag }: StoredObject,
) -> (Named, Option<crate::model::Timestamp>) {
    let tag = tag.map(|tag| tag.trim_matches('"').to_owned());
    (
        Named {
            bucket: prefix.bucket.clone(),
            key: path,
            other_key: None,
            tag,
            version: None,
            size: Some(size),
            sighting: modified.0 as u128,
        },
        Some(modified),
    )
}

/// Gives how many objects there are, and how many of them are wanted.
async fn list(
    settings: &Settings,
    prefix: &Prefix,
    store: &Store,
    items: &mut mpsc::Sender<Result<Item>>,
) -> Result<(u64, u64)> {
    let place = format!("s3://{}/{}", prefix.bucket, prefix.path);
    if let Some((own, _)) = settings.own.iter().find(|(own, folders)| folders.is_none() && under(&place, own).is_some())
    {
        bail!("{place} is inside {own}, whose files are never input; give the table a prefix of its own");
    }
    let (mut last, mut count, mut failures) = (None::<String>, 0, 0);
    let mut wanted = 0;
    let mut give = async |object| {
        let (named, modified) = item(prefix, object);
        let is_wanted = settings.wants(&named);
        wanted += u64::from(is_wanted);
        !is_wanted || items.send(Ok(Item::Object(named, modified))).await.is_ok()
    };
    'again: loop {
        let mut objects = store.objects(&prefix.path, last.as_deref())?;
        while let Some(object) = objects.next().await {
            match object {
                Ok(object) => {
                    (last, count, failures) = (Some(object.path.clone()), count + 1, 0);
                    if !give(object).await {
                        break;
                    }
                }
                Err(error) => {
                    store.has_objects(&prefix.path).await?;
                    failures += 1;
                    if failures > MOST_FAILURES {
                        bail!("cannot list {place}: {error}");
                    }
                    continue 'again;
                }
            }
        }
        break;
    }
    if count == 0
        && !prefix.path.is_empty()
        && let Some(only) = store.head(&prefix.path).await?
    {
        count += u64::from(give(only).await);
    }
    Ok((count, wanted))
}

pub fn watch<'a>(settings: &'a Settings, prefix: &'a Prefix) -> BoxStream<'a, Result<Item>> {
    let (mut sender, items) = mpsc::channel(PAGE as usize);
    let listing = async move {
        let (store, mut told) = (settings.bucket(&prefix.bucket).await?, 0);
        loop {
            let (count, wanted) = list(settings, prefix, &store, &mut sender).await?;
            let place = format!("s3://{}/{}", prefix.bucket, prefix.path);
            let Some(period) = settings.period else {
                if count == 0 {
                    tracing::warn!("there is no object at or under {place}; check the prefix");
                } else if wanted == 0 {
                    tracing::warn!(
                        "each of the {count} objects under {place} is empty, hidden or not in the pattern; check the pattern"
                    );
                }
                return anyhow::Ok(());
            };
            let requests = count.div_ceil(PAGE).max(1);
            if requests >= told * 2 {
                let usd = settings.meter.price("s3", "list", requests) * MONTH.div_duration_f64(period);
                tracing::info!(
                    "listing the {count} objects under {place} every {} costs ${usd:.2} a month; notifications, with sqs://NAME --objects, need no listing",
                    humantime::format_duration(period)
                );
                told = requests;
            }
            tokio::time::sleep(period).await;
        }
    };
    stream::select(items, listing.into_stream().filter_map(|outcome| std::future::ready(outcome.err().map(Err))))
        .boxed()
}

/// Lists and fetches the first object.
pub async fn check(settings: &Settings, prefix: &Prefix) -> Result<String> {
    let (store, (mut sender, mut items)) = (settings.bucket(&prefix.bucket).await?, mpsc::channel(0));
    let listing = async move { list(settings, prefix, &store, &mut sender).await.map(|_| store) };
    let (store, first) = futures::join!(listing, async move { items.next().await });
    let (store, Some(Ok(Item::Object(named, _)))) = (store?, first) else {
        return Ok("the prefix can be listed, and has no object to land".to_owned());
    };
    let _ = Fetched::new(store, settings.cache.clone(), &named).await?;
    Ok(format!("the prefix can be listed, and {} read", named.url()))
}
