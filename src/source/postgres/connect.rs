//! Opens connections to one host, each with the settings that make values and copies exact.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use aws_credential_types::provider::SharedCredentialsProvider;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use rustls::ClientConfig;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_postgres::config::{self, ChannelBinding};
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::address::{Binding, Host, SslMode, Target};
use super::failure::of_client;
use crate::source::aws::presign;
use crate::source::database::Outage;

/// A setting that this server does not have is passed over.
pub const PIN_SETTINGS: &str = "select pg_catalog.set_config(name, wanted, false) from (values
    ('DateStyle', 'ISO, YMD'), ('TimeZone', 'UTC'), ('IntervalStyle', 'iso_8601'), ('bytea_output', 'hex'),
    ('extra_float_digits', '3'), ('row_security', 'off'), ('standard_conforming_strings', 'on'), ('jit', 'off'),
    ('statement_timeout', '0'), ('lock_timeout', '0'), ('transaction_timeout', '0'), ('idle_session_timeout', '0'),
    ('idle_in_transaction_session_timeout', '0'), ('default_transaction_read_only', 'off'),
    ('default_transaction_isolation', 'read committed'), ('max_parallel_workers_per_gather', '0'),
    ('tcp_keepalives_idle', '30'), ('tcp_keepalives_interval', '10'), ('tcp_keepalives_count', '3')
) as pinned (name, wanted) where pg_catalog.current_setting(name, true) is not null";

pub trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Socket for S {}

#[derive(Clone)]
pub struct Iam {
    pub credentials: SharedCredentialsProvider,
    pub region: Option<String>,
}

#[derive(Clone)]
pub struct Connector {
    pub target: Arc<Target>,
    pub host: Host,
    pub tls: Arc<ClientConfig>,
    pub iam: Option<Iam>,
}

impl Connector {
    pub fn ssl_mode(&self) -> SslMode {
        if self.host.name.starts_with('/') { SslMode::Disable } else { self.target.ssl_mode }
    }

    fn unreachable(&self, why: impl std::fmt::Display) -> anyhow::Error {
        let words =
            format!("cannot reach PostgreSQL at {}: {why}; check the address, and that the server runs", self.host);
        Outage { words, is_unreachable: true }.into()
    }

    pub async fn in_time<T>(&self, opening: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::timeout(self.target.timeout, opening)
            .await
            .map_err(|_| self.unreachable("it did not answer in time"))?
    }

    pub async fn socket(&self) -> Result<Box<dyn Socket>> {
        let Host { name, address, port, .. } = &self.host;
        let open = async {
            #[cfg(unix)]
            if name.starts_with('/') {
                return Ok(Box::new(tokio::net::UnixStream::connect(format!("{name}/.s.PGSQL.{port}")).await?) as _);
            }
            let socket = TcpStream::connect((address.as_deref().unwrap_or(name), *port)).await?;
            socket.set_nodelay(true)?;
            let keepalive =
                TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));
            SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
            #[cfg(target_os = "linux")]
            SockRef::from(&socket).set_tcp_user_timeout(Some(Duration::from_secs(120)))?;
            std::io::Result::Ok(Box::new(socket) as Box<dyn Socket>)
        };
        open.await.map_err(|error| self.unreachable(error))
    }

    /// A token lasts 15 minutes, so each connection has its own.
    pub async fn password(&self) -> Result<Option<String>> {
        let Some(Iam { credentials, region }) = &self.iam else { return Ok(self.host.password.clone()) };
        let in_name = self.host.name.split_once(".rds.amazonaws.com").and_then(|(start, _)| start.rsplit('.').next());
        let region = in_name.or(region.as_deref()).context("an IAM token needs a region; set AWS_REGION")?;
        let mut url = url::Url::parse(&format!("https://{}/", self.host))?;
        let user = percent_encoding::utf8_percent_encode(&self.target.user, crate::source::aws::RESERVED);
        url.set_query(Some(&format!("Action=connect&DBUser={user}")));
        let (url, _) = presign(url, "rds-db", region, credentials).await.context("cannot make an IAM token for RDS")?;
        Ok(Some(url.as_str().trim_start_matches("https://").to_owned()))
    }

    /// The connection's task ends with its client, which also hears of any failure.
    fn log_in<'a>(&self, config: &'a Config, socket: Box<dyn Socket>) -> Result<BoxFuture<'a, Result<Client>>> {
        let mut tls = MakeRustlsConnect::new(ClientConfig::clone(&self.tls));
        let tls = MakeTlsConnect::<Box<dyn Socket>>::make_tls_connect(&mut tls, &self.host.name)?;
        let opening = config.connect_raw(socket, tls).map_err(of_client);
        Ok(opening.map_ok(|(client, connection)| (client, tokio::spawn(connection)).0).boxed())
    }

    pub async fn client(&self) -> Result<Client> {
        let (target, mut config) = (&self.target, Config::new());
        config.user(&target.user).dbname(&target.db).application_name(&target.application);
        config.ssl_mode(match self.ssl_mode() {
            SslMode::Disable => config::SslMode::Disable,
            SslMode::Prefer => config::SslMode::Prefer,
            _ => config::SslMode::Require,
        });
        config.channel_binding(match target.binding {
            Binding::Disable => ChannelBinding::Disable,
            Binding::Prefer => ChannelBinding::Prefer,
            Binding::Require => ChannelBinding::Require,
        });
        target.options.iter().for_each(|options| _ = config.options(options));
        self.password().await?.into_iter().for_each(|password| _ = config.password(password));
        let client = self.in_time(async { self.log_in(&config, self.socket().await?)?.await }).await?;
        client.batch_execute(PIN_SETTINGS).await.map_err(of_client)?;
        Ok(client)
    }
}
