//! Fetches documents by `_id`, with the official driver.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use async_trait::async_trait;
use bson::{Bson, Document, doc};
use futures::TryStreamExt;
use serde_json::Value;

use super::Documents;
use crate::runtime::{Backoff, World};
use mongodb::Client;
use mongodb::error::{Error, ErrorKind};
use mongodb::options::{ClientOptions, ReadPreference};

const IDS_A_QUERY: usize = 500;
/// BadValue, Unauthorized, AuthenticationFailed and InvalidNamespace. Trying again cures none of them.
const REFUSALS: [i32; 4] = [2, 13, 18, 73];

pub struct Database {
    client: Client,
    world: World,
}

impl Database {
    pub async fn connect(url: &str, world: World) -> Result<Self> {
        // The driver's words may quote the URL, which may hold a password.
        let mut options = ClientOptions::parse(url).await.map_err(|_| {
            anyhow!("--lookup is not a MongoDB URL that resolves; write mongodb://USER:PASSWORD@HOST:PORT")
        })?;
        options.server_selection_timeout.get_or_insert(Duration::from_secs(5));
        options.app_name.get_or_insert_with(|| "alluvium".to_owned());
        // A secondary may be behind the event, and its document would then lack the change for good.
        options.selection_criteria = Some(ReadPreference::Primary.into());
        let client = Client::with_options(options)?;
        if let Err(error) = client.database("admin").run_command(doc! {"ping": 1}).await {
            bail!("cannot use the MongoDB of --lookup: {}; check its address and credentials", error.kind);
        }
        Ok(Self { client, world })
    }

    async fn query(&self, db: &str, collection: &str, ids: &[Bson]) -> Result<Vec<Document>> {
        let documents = self.client.database(db).collection::<Document>(collection);
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
        loop {
            let found: Result<_, Error> =
                async { documents.find(doc! {"_id": {"$in": ids}}).await?.try_collect().await }.await;
            match found.map_err(|error| *error.kind) {
                Ok(found) => return Ok(found),
                Err(kind) if is_refusal(&kind) => {
                    bail!("MongoDB refused to read {db}.{collection}: {kind}; let the user of --lookup read it")
                }
                Err(kind) => tracing::warn!(
                    "cannot read {db}.{collection} from MongoDB: {kind}; trying again, and nothing is lost meanwhile"
                ),
            }
            backoff.wait(&self.world).await;
        }
    }
}

fn is_refusal(kind: &ErrorKind) -> bool {
    match kind {
        ErrorKind::Command(command) => REFUSALS.contains(&command.code),
        other => matches!(other, ErrorKind::Authentication { .. } | ErrorKind::InvalidArgument { .. }),
    }
}

/// The same for an Int and a Long that are equal, as they are to MongoDB.
fn identity(id: &Bson) -> String {
    id.clone().into_relaxed_extjson().to_string()
}

/// An id comes from a message, and must stay a value: inside `$in`, these would be a pattern or an operator.
fn is_value(id: &Bson) -> bool {
    match id {
        Bson::Document(fields) => fields.keys().all(|name| !name.starts_with('$')),
        other => !matches!(other, Bson::RegularExpression(_) | Bson::Array(_) | Bson::Undefined),
    }
}

#[async_trait]
impl Documents for Database {
    async fn find(&self, db: &str, collection: &str, ids: &[Value]) -> Result<Vec<Option<Value>>> {
        let mut documents = Vec::new();
        for ids in ids.chunks(IDS_A_QUERY) {
            let ids: Vec<_> = ids.iter().map(|id| Bson::try_from(id.clone()).ok().filter(is_value)).collect();
            let found = self.query(db, collection, &ids.iter().flatten().cloned().collect::<Vec<_>>()).await?;
            let mut found: HashMap<_, _> =
                found.into_iter().filter_map(|found| Some((identity(found.get("_id")?), found))).collect();
            let document =
                |id: Option<Bson>| Some(Bson::Document(found.remove(&identity(&id?))?).into_canonical_extjson());
            documents.extend(ids.into_iter().map(document));
        }
        Ok(documents)
    }
}
