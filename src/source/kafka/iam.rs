//! Amazon MSK's IAM authentication: an OAUTHBEARER token that is a presigned request.

use std::time::SystemTime;

use anyhow::{Context, Result};
use aws_credential_types::provider::SharedCredentialsProvider;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use rdkafka::client::OAuthToken;

use crate::source::aws::presign;

#[derive(Clone)]
pub struct Iam {
    pub credentials: SharedCredentialsProvider,
    pub region: String,
    pub runtime: tokio::runtime::Handle,
}

impl Iam {
    /// Blocks, so it is only for the consumer's own thread.
    pub fn token(&self) -> Result<OAuthToken> {
        let url =
            url::Url::parse(&format!("https://kafka.{}.amazonaws.com/?Action=kafka-cluster%3AConnect", self.region))?;
        let signing = presign(url, "kafka-cluster", &self.region, &self.credentials);
        let (mut url, expiry) = self.runtime.block_on(signing).context("cannot make a token for MSK")?;
        url.query_pairs_mut().append_pair("User-Agent", "alluvium");
        let lifetime_ms = expiry.duration_since(SystemTime::UNIX_EPOCH)?.as_millis() as i64;
        Ok(OAuthToken {
            token: URL_SAFE_NO_PAD.encode(url.as_str()),
            principal_name: "alluvium".to_owned(),
            lifetime_ms,
        })
    }
}
