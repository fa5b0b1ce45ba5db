//! `--metrics`: serves `/metrics` and `/healthz`.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use crate::meter::{self, Meter};
use crate::runtime::World;

/// A client that hangs holds nothing for longer.
const CONNECTION_TIME: Duration = Duration::from_secs(10);

/// Each meter comes with its pipeline's name.
pub async fn serve(address: &str, meters: Vec<(String, Arc<Meter>)>, world: World) -> Result<()> {
    let listener = TcpListener::bind(address).await;
    let listener =
        listener.with_context(|| format!("cannot serve metrics at {address}; give --metrics a free HOST:PORT"))?;
    tracing::info!("serving /metrics and /healthz at {}", listener.local_addr()?);
    let meters: Arc<[_]> = meters.into();
    tokio::spawn(async move {
        loop {
            let Ok((connection, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (meters, world) = (meters.clone(), world.clone());
            let service = service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(answer(request.uri().path(), &meters, &world)))
            });
            let served = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(connection), service);
            tokio::spawn(tokio::time::timeout(CONNECTION_TIME, served));
        }
    });
    Ok(())
}

fn answer(path: &str, meters: &[(String, Arc<Meter>)], world: &World) -> Response<Full<Bytes>> {
    let complaint =
        |(name, meter): &(String, Arc<Meter>)| Some(format!("{name:?} {}\n", meter.health().complaint(world.now())?));
    let (status, body) = match (path, meters.iter().filter_map(complaint).collect::<String>()) {
        ("/metrics", _) => match meter::render(meters, world.now()) {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
        },
        ("/healthz", complaints) if complaints.is_empty() => (StatusCode::OK, "ok\n".to_owned()),
        ("/healthz", complaints) => (StatusCode::SERVICE_UNAVAILABLE, complaints),
        _ => (StatusCode::NOT_FOUND, "try /metrics or /healthz\n".to_owned()),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
    response
}
