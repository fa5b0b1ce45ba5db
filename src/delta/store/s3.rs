//! The S3 client: the AWS credential chain, and a meter on the wire.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential, S3ConditionalPut};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::{ClientConfigKey, ClientOptions, CredentialProvider, ObjectStore, RetryConfig};
use tokio::sync::Mutex;

use super::failure::transient;
use crate::meter::Meter;

/// What the AWS chain found, and the `AWS_*` variables, some of which only `object_store` knows.
#[derive(Clone)]
pub struct Aws {
    pub sdk: SdkConfig,
    pub variables: Vec<(String, String)>,
}

pub async fn connect(bucket: &str, aws: &Aws, meter: Arc<Meter>) -> Result<Arc<dyn ObjectStore>> {
    let provider = aws.sdk.credentials_provider().context("no AWS credentials were found")?;
    let credentials = ChainCredentials { provider, cached: Mutex::new(None) };
    credentials.get_credential().await.map_err(|_| {
        anyhow!("no AWS credentials were found; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or attach a role")
    })?;

    // A 128 MiB upload on a slow link outlasts the default of 30 seconds.
    let mut builder =
        AmazonS3Builder::new().with_client_options(ClientOptions::new().with_timeout(Duration::from_secs(120)));
    if let Some(region) = aws.sdk.region() {
        builder = builder.with_region(region.as_ref());
    }
    if let Some(endpoint) = aws.sdk.endpoint_url() {
        builder = builder.with_endpoint(endpoint);
    }
    for (name, value) in &aws.variables {
        if let Ok(key) = name.to_ascii_lowercase().parse() {
            builder = builder.with_config(key, value);
        }
    }
    if let Some(endpoint) = builder.get_config_value(&Key::S3Endpoint).or(builder.get_config_value(&Key::Endpoint)) {
        let url = url::Url::parse(&endpoint)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https") && !endpoint.contains(' '));
        let url =
            url.with_context(|| format!("the S3 endpoint {endpoint:?} is not a URL; write it as https://host:port"))?;
        let allowed =
            builder.get_config_value(&Key::Client(ClientConfigKey::AllowHttp)).unwrap_or_default().to_ascii_lowercase();
        ensure!(
            url.scheme() == "https" || matches!(&allowed[..], "true" | "1" | "yes" | "y" | "on"),
            "the S3 endpoint {endpoint} is not encrypted; use https, or set AWS_ALLOW_HTTP=true"
        );
    }
    let store = builder
        .with_bucket_name(bucket)
        .with_credentials(Arc::new(credentials))
        .with_conditional_put(S3ConditionalPut::ETagMatch)
        // `Store` retries, since it alone knows which requests are safe to repeat.
        .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
        .with_http_connector(Metered { inner: ReqwestConnector::default(), meter })
        .build()
        .context("the AWS_* variables do not make a usable S3 client")?;
    Ok(Arc::new(store))
}

#[derive(Debug)]
struct ChainCredentials {
    provider: SharedCredentialsProvider,
    cached: Mutex<Option<Credentials>>,
}

#[async_trait]
impl CredentialProvider for ChainCredentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut cached = self.cached.lock().await;
        let soon = SystemTime::now() + Duration::from_secs(240);
        let current = match cached.take().filter(|credentials| credentials.expiry().is_none_or(|expiry| expiry > soon))
        {
            Some(credentials) => credentials,
            None => self
                .provider
                .provide_credentials()
                .await
                .map_err(|error| transient(format!("cannot renew the AWS credentials: {error}")))?,
        };
        let current = cached.insert(current);
        let header_safe = |text: &str| text.bytes().all(|byte| byte.is_ascii_graphic());
        if !header_safe(current.access_key_id()) || !current.session_token().is_none_or(header_safe) {
            return Err(object_store::Error::Generic {
                store: "S3",
                source: "the AWS credentials hold a space or a line end".into(),
            });
        }
        Ok(Arc::new(AwsCredential {
            key_id: current.access_key_id().to_owned(),
            secret_key: current.secret_access_key().to_owned(),
            token: current.session_token().map(str::to_owned),
        }))
    }
}

#[derive(Debug)]
struct Metered<T> {
    inner: T,
    meter: Arc<Meter>,
}

impl HttpConnector for Metered<ReqwestConnector> {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Metered { inner: self.inner.connect(options)?, meter: self.meter.clone() }))
    }
}

#[async_trait]
impl HttpService for Metered<HttpClient> {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let query = request.uri().query().unwrap_or_default();
        let kind = match request.method().as_str() {
            "GET" if query.contains("list-type") => "list",
            "GET" => "get",
            "HEAD" => "head",
            "DELETE" => "delete",
            "POST" if query.starts_with("delete") => "delete",
            _ => "put",
        };
        let response = self.inner.execute(request).await;
        if !response.as_ref().is_err_and(|error| error.kind() == HttpErrorKind::Connect) {
            self.meter.request("s3", kind);
        }
        // object_store hides the status of a failed request, so it is judged here.
        let response = response?;
        match response.status().as_u16() {
            408 | 429 | 500 | 502..=599 => {
                Err(HttpError::new_boxed(HttpErrorKind::Unknown, format!("S3 answered {}", response.status()).into()))
            }
            _ => Ok(response),
        }
    }
}
