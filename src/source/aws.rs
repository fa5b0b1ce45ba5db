//! What the AWS sources share: the client's settings, and sorting failures into two kinds.

use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow};
use aws_config::retry::RetryConfig;
use aws_config::sts::AssumeRoleProvider;
use aws_config::timeout::TimeoutConfig;
use aws_config::{Region, SdkConfig};
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_sdk_sqs::config::http::HttpResponse;
use aws_sdk_sqs::error::{ProvideErrorMetadata, SdkError};
use aws_sigv4::http_request::{SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};
use url::Url;

use crate::runtime::{Backoff, World};

/// All but what SigV4 leaves as it is in a query.
pub const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const TOKEN_LIFETIME: Duration = Duration::from_secs(900);

/// A signed GET, which is how MSK and RDS take an identity, and when it expires.
pub async fn presign(
    mut url: Url,
    service: &str,
    region: &str,
    credentials: &SharedCredentialsProvider,
) -> anyhow::Result<(Url, SystemTime)> {
    let (credentials, now) =
        (credentials.provide_credentials().await.context("no AWS credentials were found")?, SystemTime::now());
    let expiry = credentials.expiry().map_or(now + TOKEN_LIFETIME, |expiry| expiry.min(now + TOKEN_LIFETIME));
    let mut settings = SigningSettings::default();
    (settings.signature_location, settings.expires_in) = (SignatureLocation::QueryParams, Some(TOKEN_LIFETIME));
    let identity = credentials.into();
    let params = SigningParams::builder()
        .identity(&identity)
        .region(region)
        .name(service)
        .time(now)
        .settings(settings)
        .build()?;
    let request = SignableRequest::new("GET", url.to_string(), std::iter::empty(), SignableBody::Bytes(&[]))?;
    let (signature, _) = sign(request, &params.into())?.into_parts();
    url.query_pairs_mut().extend_pairs(signature.params());
    Ok((url, expiry))
}

/// A call that failed.
#[derive(Debug)]
pub enum Failure {
    /// Trying again may help.
    Transient(anyhow::Error),
    Permanent(anyhow::Error),
}

impl Failure {
    pub fn into_error(self) -> anyhow::Error {
        let (Self::Transient(error) | Self::Permanent(error)) = self;
        error
    }

    /// `action` is the call's name in IAM, and `place` what it was made on.
    pub fn of<E>(error: &SdkError<E, HttpResponse>, action: &str, place: &str) -> Self
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let (code, status) =
            (error.code().unwrap_or_default(), error.raw_response().map(|reply| reply.status().as_u16()));
        let failed = |why: &str| anyhow!("{action} on {place} failed: {why}");
        let has = |words: &[&str]| words.iter().any(|word| code.contains(word));
        let said = format!("{code}: {}", error.message().unwrap_or_default());
        match status {
            _ if has(&["Throttl", "LimitExceeded", "ThroughputExceeded"]) => Self::Transient(failed(&said)),
            _ if has(&["NonExistentQueue", "QueueDoesNotExist", "ResourceNotFound"]) => {
                Self::Permanent(failed("it does not exist; check its name, the region and the account"))
            }
            _ if has(&["Expired"]) => Self::Permanent(failed(&format!("renew the AWS credentials ({said})"))),
            _ if has(&["InvalidClientTokenId", "Signature", "UnrecognizedClient"]) => Self::Permanent(failed(
                &format!("the credentials were refused; check the key or profile in use ({code})"),
            )),
            _ if has(&["Kms", "KMS"]) => Self::Permanent(failed(&format!(
                "allow kms:Decrypt on its key, and check that the key is enabled ({said})"
            ))),
            _ if has(&["AccessDenied"]) || status == Some(403) => {
                Self::Permanent(failed(&format!("access was denied; allow {action} ({said})")))
            }
            Some(status @ 400..500) if status != 408 && status != 429 => {
                Self::Permanent(failed(&format!("{status} {said}")))
            }
            Some(status @ 400..) => Self::Transient(failed(&format!("the service answered {status}"))),
            _ => {
                let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
                Self::Transient(failed(&causes.last().map(ToString::to_string).unwrap_or_default()))
            }
        }
    }
}

/// Tries a call a few times. For start-up, where a wrong address should be reported soon.
pub async fn persist<T, F: Future<Output = Result<T, Failure>>>(
    world: &World,
    call: impl Fn() -> F,
) -> anyhow::Result<T> {
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(2));
    for _ in 0..4 {
        match call().await {
            Err(Failure::Transient(_)) => backoff.wait(world).await,
            settled => return settled.map_err(Failure::into_error),
        }
    }
    call().await.map_err(|failure| match failure {
        Failure::Transient(error) => anyhow!("{error}; check the credentials, the endpoint and the network"),
        Failure::Permanent(error) => error,
    })
}

/// The settings for a source's client. `region` is the one that its address names, if any.
pub async fn configure(base: &SdkConfig, region: Option<&str>, role: Option<&str>) -> anyhow::Result<SdkConfig> {
    let region = region.map(|name| Region::new(name.to_owned())).or_else(|| base.region().cloned());
    anyhow::ensure!(region.is_some(), "no AWS region is set; set AWS_REGION, or give the source as an ARN");
    let regional = base.to_builder().region(region).build();
    let mut settings = regional.to_builder();
    if let Some(role) = role {
        let assumed = AssumeRoleProvider::builder(role).session_name("alluvium").configure(&regional).build().await;
        settings = settings.credentials_provider(SharedCredentialsProvider::new(assumed));
    }
    // The sources retry by themselves, so that each attempt is paced and counted.
    let timeouts = TimeoutConfig::builder()
        .connect_timeout(Duration::from_secs(3))
        .operation_attempt_timeout(Duration::from_secs(30));
    Ok(settings.retry_config(RetryConfig::disabled()).timeout_config(timeouts.build()).build())
}
