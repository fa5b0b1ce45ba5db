//! The few calls to AWS Glue that keep a table's entry as Athena and Trino expect it.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use serde_json::{Value, json};

use crate::delta::Aws;
use crate::model::{Column, Type};

const TIMEOUT: Duration = Duration::from_secs(5);
const NOT_FOUND: &str = "EntityNotFoundException";
/// What an update takes of the entry that it replaces.
const KEPT: [&str; 6] = ["Description", "Owner", "Retention", "Parameters", "StorageDescriptor", "TableType"];

pub struct Glue {
    pub database: String,
    client: reqwest::Client,
    endpoint: String,
    region: String,
    credentials: SharedCredentialsProvider,
}

pub enum Registered {
    Ours,
    /// The name is that of a table at this place.
    Taken(String),
}

fn hive_type(kind: &Type) -> String {
    let inner = |index: usize| hive_type(&kind.children()[index].kind);
    match kind {
        Type::Byte => "tinyint".to_owned(),
        Type::Short => "smallint".to_owned(),
        Type::Integer => "int".to_owned(),
        Type::Long => "bigint".to_owned(),
        Type::TimestampNtz => "timestamp".to_owned(),
        Type::Void | Type::Variant(_) => "string".to_owned(),
        Type::Array(_) => format!("array<{}>", inner(0)),
        Type::Map(_) => format!("map<{},{}>", inner(0), inner(1)),
        Type::Struct(members) => {
            // Engines take the true names from the table's log.
            let member =
                |it: &Column| format!("{}:{}", it.name.replace([':', '<', '>', ','], "_"), hive_type(&it.kind));
            let members = Vec::from_iter(members.iter().map(member));
            format!("struct<{}>", members.join(","))
        }
        plain => plain.to_string(),
    }
}

fn same_place(a: &str, b: &str) -> bool {
    let [a, b] = [a, b].map(|place| place.split_once("://").map_or(place, |(_, rest)| rest).trim_end_matches('/'));
    a == b
}

impl Glue {
    pub fn new(database: &str, aws: &Aws) -> Result<Self> {
        let region = aws.sdk.region().context("--catalog needs an AWS region; set AWS_REGION")?.to_string();
        let own = std::env::var("AWS_ENDPOINT_URL_GLUE").ok().filter(|url| !url.is_empty());
        let suffix = if region.starts_with("cn-") { ".cn" } else { "" };
        Ok(Self {
            database: database.to_owned(),
            client: reqwest::Client::builder().timeout(TIMEOUT).build()?,
            endpoint: own
                .or(aws.sdk.endpoint_url().map(str::to_owned))
                .unwrap_or_else(|| format!("https://glue.{region}.amazonaws.com{suffix}")),
            credentials: aws.sdk.credentials_provider().context("no AWS credentials were found")?,
            region,
        })
    }

    /// `None` if what it names does not exist.
    async fn call(&self, action: &str, body: Value) -> Result<Option<Value>> {
        let (target, body) = (format!("AWSGlue.{action}"), body.to_string());
        let headers = [("content-type", "application/x-amz-json-1.1"), ("x-amz-target", &target)];
        let identity = self.credentials.provide_credentials().await.context("no AWS credentials were found")?.into();
        let params = SigningParams::builder().identity(&identity).region(&self.region).name("glue");
        let params = params.time(SystemTime::now()).settings(SigningSettings::default()).build()?;
        let signable =
            SignableRequest::new("POST", &self.endpoint, headers.into_iter(), SignableBody::Bytes(body.as_bytes()))?;
        let (signature, _) = sign(signable, &params.into())?.into_parts();
        let all = headers.into_iter().chain(signature.headers());
        let request = all.fold(self.client.post(&self.endpoint), |request, (name, value)| request.header(name, value));
        let unreachable =
            |error: reqwest::Error| anyhow!("Glue cannot be reached: {}", anyhow::Error::from(error).root_cause());
        let reply = request.body(body).send().await.map_err(unreachable)?;
        let status = reply.status();
        let reply: Value = serde_json::from_slice(&reply.bytes().await.map_err(unreachable)?).unwrap_or_default();
        let code = reply["__type"].as_str().and_then(|kind| kind.rsplit('#').next()).unwrap_or_default();
        match code {
            _ if status.is_success() => Ok(Some(reply)),
            NOT_FOUND => Ok(None),
            "AlreadyExistsException" if action == "CreateDatabase" => Ok(Some(reply)),
            "AccessDeniedException" => {
                bail!("access was denied; allow glue:{action} on the catalog, the database and its tables")
            }
            _ => bail!(
                "{action} failed: {status} {code} {}",
                reply["Message"].as_str().or(reply["message"].as_str()).unwrap_or_default()
            ),
        }
    }

    /// Tests that entries may be read.
    pub async fn check(&self) -> Result<()> {
        self.call("GetTable", json!({"DatabaseName": self.database, "Name": "alluvium_check"})).await.map(drop)
    }

    /// Makes or updates the entry, unless it is another table's. What people have added to it stays.
    pub async fn register(&self, name: &str, place: &str, columns: &[Column]) -> Result<Registered> {
        let found = self
            .call("GetTable", json!({"DatabaseName": self.database, "Name": name}))
            .await?
            .map(|it| it["Table"].clone());
        let mut entry = json!({"Name": name, "TableType": "EXTERNAL_TABLE", "StorageDescriptor": {
            "Location": place,
            "InputFormat": "org.apache.hadoop.mapred.SequenceFileInputFormat",
            "OutputFormat": "org.apache.hadoop.hive.ql.io.HiveSequenceFileOutputFormat",
            "SerdeInfo": {"SerializationLibrary": "org.apache.hadoop.hive.serde2.lazy.LazySimpleSerDe"},
        }});
        if let Some(found) = &found {
            let storage = &found["StorageDescriptor"];
            let theirs = storage["SerdeInfo"]["Parameters"]["path"]
                .as_str()
                .or(storage["Location"].as_str())
                .unwrap_or_default();
            if !same_place(theirs, place) {
                return Ok(Registered::Taken(theirs.to_owned()));
            }
            KEPT.into_iter()
                .filter(|field| !found[field].is_null())
                .for_each(|field| entry[field] = found[field].clone());
        }
        let (before, storage) = (entry.clone(), &mut entry["StorageDescriptor"]);
        let column = |column: &Column| {
            let (name, known) = (column.name.to_lowercase(), storage["Columns"].as_array().into_iter().flatten());
            let mut column_entry =
                known.into_iter().find(|it| it["Name"] == name).cloned().unwrap_or(json!({"Name": name}));
            column_entry["Type"] = hive_type(&column.kind).into();
            column_entry
        };
        storage["Columns"] = columns.iter().map(column).collect::<Value>();
        storage["SerdeInfo"]["Parameters"]["path"] = place.into();
        for (parameter, value) in
            [("EXTERNAL", "TRUE"), ("table_type", "DELTA"), ("spark.sql.sources.provider", "delta")]
        {
            entry["Parameters"][parameter] = value.into();
        }
        if found.is_some() && entry == before {
            return Ok(Registered::Ours);
        }
        let mut input = json!({"DatabaseName": self.database, "TableInput": entry});
        if found.is_some() {
            input["SkipArchive"] = true.into();
            self.call("UpdateTable", input).await?.context("its entry was deleted meanwhile")?;
        } else if self.call("CreateTable", input.clone()).await?.is_none() {
            self.call("CreateDatabase", json!({"DatabaseInput": {"Name": self.database}})).await?;
            self.call("CreateTable", input).await?.context("the database was deleted meanwhile")?;
        }
        Ok(Registered::Ours)
    }
}
