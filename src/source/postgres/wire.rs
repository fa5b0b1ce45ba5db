//! A replication connection, which tokio-postgres has no mode for: logging in, and simple commands.

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, Bytes, BytesMut};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256};
use postgres_protocol::message::frontend;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::TlsConnector;

use super::address::{Binding, SslMode};
use super::connect::{Connector, PIN_SETTINGS, Socket};
use super::failure::{lost, no_password, of_io, refusal};
use super::tls;

pub const READ_BYTES: usize = 256 << 10;
/// The longest message that a server sends.
const MOST_BYTES: usize = 1 << 30;

pub struct Wire {
    pub socket: Box<dyn Socket>,
    pub input: BytesMut,
}

/// The length of the message that the input starts with, if its head has come.
pub fn frame_length(input: &[u8]) -> Result<Option<usize>> {
    let Some([_, length @ ..]) = input.first_chunk::<5>() else { return Ok(None) };
    let length = u32::from_be_bytes(*length) as usize;
    ensure!((4..=MOST_BYTES).contains(&length), "the server does not speak PostgreSQL's protocol; check the port");
    Ok(Some(length + 1))
}

/// The failure that an `ErrorResponse` tells of.
pub fn failure(body: &[u8]) -> anyhow::Error {
    let field =
        |tag: u8| body.split(|byte| *byte == 0).find_map(|it| it.strip_prefix(&[tag])).map(String::from_utf8_lossy);
    refusal(&field(b'C').unwrap_or_default(), &field(b'M').unwrap_or_default(), field(b'D').as_deref())
}

impl Wire {
    pub async fn open(connector: &Connector) -> Result<Self> {
        let password = connector.password().await?;
        let open = async {
            let (mut wire, end_point) = Self::secured(connector).await?;
            wire.log_in(connector, password, end_point).await.map(|()| wire)
        };
        let mut wire = connector.in_time(open).await?;
        wire.query(PIN_SETTINGS).await?;
        Ok(wire)
    }

    /// With what a login can be bound to.
    async fn secured(connector: &Connector) -> Result<(Self, Option<Vec<u8>>)> {
        let mut wire = Self { socket: connector.socket().await?, input: BytesMut::new() };
        if connector.ssl_mode() == SslMode::Disable {
            return Ok((wire, None));
        }
        wire.send(|out| {
            frontend::ssl_request(out);
            Ok(())
        })
        .await?;
        if wire.socket.read_u8().await.map_err(of_io)? != b'S' {
            ensure!(connector.ssl_mode() == SslMode::Prefer, "the server has no TLS; turn it on, or check sslmode");
            return Ok((wire, None));
        }
        let name = ServerName::try_from(connector.host.name.clone())?;
        let socket = TlsConnector::from(connector.tls.clone()).connect(name, wire.socket).await.map_err(of_io)?;
        let end_point = socket.get_ref().1.peer_certificates().and_then(|chain| tls::end_point(chain.first()?));
        Ok((Self { socket: Box::new(socket), input: wire.input }, end_point))
    }

    async fn log_in(
        &mut self,
        connector: &Connector,
        password: Option<String>,
        end_point: Option<Vec<u8>>,
    ) -> Result<()> {
        let target = &connector.target;
        let parameters = [
            ("user", &*target.user),
            ("database", &target.db),
            ("replication", "database"),
            ("client_encoding", "UTF8"),
            ("application_name", &target.application),
        ];
        let options = target.options.as_deref().map(|options| ("options", options));
        self.send(|out| frontend::startup_message(parameters.into_iter().chain(options), out)).await?;
        let password = || password.as_deref().map(str::as_bytes).ok_or_else(no_password);
        let (mut scram, mut is_bound) = (None::<ScramSha256>, false);
        loop {
            let (tag, mut body) = self.receive().await?;
            let step = if tag == b'R' { body.try_get_u32()? } else { continue };
            let is_offered = |name: &str| body.split(|byte| *byte == 0).any(|offered| offered == name.as_bytes());
            let end_point = end_point.clone().filter(|_| target.binding != Binding::Disable);
            is_bound |= step == 10 && is_offered(SCRAM_SHA_256_PLUS) && end_point.is_some();
            ensure!(
                is_bound || target.binding != Binding::Require,
                "the server offers no channel binding; use SCRAM under TLS, or leave out channel_binding=require"
            );
            match (step, &mut scram) {
                (0, None) => break,
                (3, None) => {
                    let password = password()?;
                    self.send(|out| frontend::password_message(password, out)).await?;
                }
                (5, None) => {
                    let hash = md5_hash(target.user.as_bytes(), password()?, body.try_get_u32()?.to_be_bytes());
                    self.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
                }
                (10, None) => {
                    let (name, binding) = match end_point {
                        Some(hash) if is_bound => (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash)),
                        Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
                        None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
                    };
                    let scram = scram.insert(ScramSha256::new(password()?, binding));
                    self.send(|out| frontend::sasl_initial_response(name, scram.message(), out)).await?;
                }
                (11, Some(scram)) => {
                    scram.update(&body)?;
                    self.send(|out| frontend::sasl_response(scram.message(), out)).await?;
                }
                (12, Some(exchange)) => {
                    exchange.finish(&body).context("the server did not prove that it knows the password")?;
                    scram = None;
                }
                _ => bail!(
                    "the server asks for a way of logging in that is not supported; allow scram-sha-256 in pg_hba.conf"
                ),
            }
        }
        while self.receive().await?.0 != b'Z' {}
        Ok(())
    }

    pub async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> std::io::Result<()>) -> Result<()> {
        let mut out = BytesMut::new();
        write(&mut out)?;
        self.socket.write_all(&out).await.map_err(of_io)?;
        self.socket.flush().await.map_err(of_io)
    }

    /// Spares the server's log a line about a broken connection.
    pub async fn close(mut self) {
        let _ = self
            .send(|out| {
                frontend::terminate(out);
                Ok(())
            })
            .await;
    }

    /// Dropping the future loses nothing.
    pub async fn fill(&mut self) -> Result<()> {
        if self.input.capacity() - self.input.len() < READ_BYTES / 8 {
            self.input.reserve(READ_BYTES.max(self.input.len()));
        }
        match self.socket.read_buf(&mut self.input).await.map_err(of_io)? {
            0 => Err(lost("the server has closed it")),
            _ => Ok(()),
        }
    }

    /// The next message's tag and body.
    pub async fn receive(&mut self) -> Result<(u8, Bytes)> {
        loop {
            match frame_length(&self.input)?.filter(|length| *length <= self.input.len()) {
                Some(length) => {
                    let frame = self.input.split_to(length).freeze();
                    return if frame[0] == b'E' { Err(failure(&frame[5..])) } else { Ok((frame[0], frame.slice(5..))) };
                }
                None => self.fill().await?,
            }
        }
    }

    /// The values of the first row. A command that starts a stream has none.
    pub async fn query(&mut self, command: &str) -> Result<Vec<String>> {
        self.send(|out| frontend::query(command, out)).await?;
        let mut values = Vec::new();
        loop {
            match self.receive().await? {
                (b'Z' | b'W', _) => return Ok(values),
                (b'D', mut row) if values.is_empty() => {
                    for _ in 0..row.try_get_u16()? {
                        let length = usize::try_from(row.try_get_i32()?).unwrap_or(0).min(row.len());
                        values.push(String::from_utf8_lossy(&row.split_to(length)).into_owned());
                    }
                }
                _ => {}
            }
        }
    }
}
