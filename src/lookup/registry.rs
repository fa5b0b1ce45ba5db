//! Fetches schemas by id from a registry that speaks Confluent's API.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use reqwest::{Client, StatusCode};
use serde::Deserialize;
use url::Url;

use super::references;
use crate::runtime::{Backoff, World};

pub struct Registry {
    client: Client,
    /// Without the credentials and the query, so that it can be shown.
    url: Url,
    query: Option<String>,
    credentials: Option<(String, String)>,
    world: World,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Found {
    schema: String,
    schema_type: Option<String>,
    #[serde(default)]
    references: Vec<Reference>,
}

#[derive(Deserialize)]
struct Reference {
    name: String,
    subject: String,
    version: i64,
}

#[derive(Deserialize)]
struct Refusal {
    error_code: u32,
}

/// For a subject, a version and a schema.
const NOT_FOUND: [u32; 3] = [40401, 40402, 40403];
const MAX_REFERENCES: usize = 200;

impl Registry {
    pub fn new(url: &str, world: World) -> Result<Self> {
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.context("--schema-registry is not a URL; write https://USER:PASSWORD@HOST:PORT")?;
        // The start of such a password would be taken for the host, and the rest of it sent there.
        let bare_query = url.query().and_then(|query| query.split('=').next());
        ensure!(
            ![Some(url.path()), bare_query, url.fragment()].into_iter().flatten().any(|part| part.contains('@')),
            "--schema-registry has an @ after its host; in a password, write / as %2F, ? as %3F and # as %23"
        );
        let query = url.query().map(str::to_owned);
        url.set_query(None);
        url.set_fragment(None);
        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let credentials = (!url.username().is_empty())
            .then(|| (decoded(url.username()), decoded(url.password().unwrap_or_default())));
        url.set_password(None).and(url.set_username("")).map_err(|()| anyhow!("--schema-registry has no host"))?;
        Ok(Self { client: Client::builder().timeout(Duration::from_secs(20)).build()?, url, query, credentials, world })
    }

    async fn get(&self, path: &str) -> Result<(StatusCode, bytes::Bytes), String> {
        let separator = if path.contains('?') { '&' } else { '?' };
        let query = self.query.as_ref().map_or_else(String::new, |query| format!("{separator}{query}"));
        let mut request = self.client.get(format!("{}/{path}{query}", self.url.as_str().trim_end_matches('/')));
        if let Some((user, password)) = &self.credentials {
            request = request.basic_auth(user, Some(password));
        }
        let answer = async { request.send().await.map(|reply| (reply.status(), reply.bytes())) };
        let root = |error: reqwest::Error| anyhow::Error::from(error).root_cause().to_string();
        let (status, body) = answer.await.map_err(root)?;
        Ok((status, body.await.map_err(root)?))
    }

    fn refusal(&self, status: StatusCode) -> anyhow::Error {
        anyhow!(
            "the schema registry at {} answered {status}; check the address and the credentials of --schema-registry",
            self.url
        )
    }

    pub async fn check(&self) -> Result<()> {
        match self.get("schemas/types").await {
            Ok((status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN), _)) => Err(self.refusal(status)),
            Ok(_) => Ok(()),
            Err(why) => bail!("cannot reach the schema registry at {}: {why}; check --schema-registry", self.url),
        }
    }

    /// The schema's text with all that it refers to, or why a message with this id cannot be read.
    pub async fn schema(&self, id: u32) -> Result<Result<String, String>> {
        let Found { schema, references: mut wanted, .. } = match self.find(&format!("schemas/ids/{id}"), id).await? {
            Some(Found { schema_type: Some(kind), .. }) if kind != "AVRO" => {
                return Ok(Err(format!("its schema {id} is {kind}, not Avro; check --format")));
            }
            Some(found) if found.references.is_empty() => return Ok(Ok(found.schema)),
            Some(found) => found,
            None => {
                return Ok(Err(format!("the registry has no schema {id}; check that the producer uses the same one")));
            }
        };
        let mut others = HashMap::new();
        while let Some(Reference { name, subject, version }) = wanted.pop() {
            if others.contains_key(&name) {
                continue;
            }
            if others.len() == MAX_REFERENCES {
                return Ok(Err(format!(
                    "its schema {id} refers to more than {MAX_REFERENCES} others; register it whole"
                )));
            }
            // Old messages may still need a version that has been deleted.
            let path =
                format!("subjects/{}/versions/{version}?deleted=true", utf8_percent_encode(&subject, NON_ALPHANUMERIC));
            let Some(found) = self.find(&path, id).await? else {
                return Ok(Err(format!(
                    "its schema {id} refers to version {version} of {subject:?}, which the registry lacks; register that again"
                )));
            };
            wanted.extend(found.references);
            others.insert(name, serde_json::from_str(&found.schema).unwrap_or_default());
        }
        // Text that is not JSON is refused where schemas are read.
        let Ok(mut whole) = serde_json::from_str(&schema) else { return Ok(Ok(schema)) };
        references::write_out(&mut whole, &mut others);
        Ok(Ok(whole.to_string()))
    }

    /// `None` if the registry says that it has none. It waits out an outage.
    async fn find(&self, path: &str, id: u32) -> Result<Option<Found>> {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
        loop {
            let why = match self.get(path).await {
                Ok((StatusCode::OK, body)) => match serde_json::from_slice(&body) {
                    Ok(found) => return Ok(Some(found)),
                    Err(_) => "its answer is not a schema".to_owned(),
                },
                // A plain 404 may come from a proxy, or from a wrong address.
                Ok((StatusCode::NOT_FOUND, body))
                    if serde_json::from_slice(&body)
                        .is_ok_and(|refusal: Refusal| NOT_FOUND.contains(&refusal.error_code)) =>
                {
                    return Ok(None);
                }
                Ok((status, _)) if status.is_client_error() && !matches!(status.as_u16(), 408 | 429) => {
                    return Err(self.refusal(status));
                }
                Ok((status, _)) => format!("it answered {status}"),
                Err(why) => why,
            };
            tracing::warn!(
                "cannot get schema {id} from {}: {why}; trying again, and nothing is lost meanwhile",
                self.url
            );
            backoff.wait(&self.world).await;
        }
    }
}
