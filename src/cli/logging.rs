//! Logs on stderr, one line an event.

use std::fmt::{self};
use std::io::{self, Write};

use clap::ValueEnum;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, FormattedFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Layer, Registry};

use super::progress;
use super::redact::redact;

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn start(format: LogFormat) {
    let layer = tracing_subscriber::fmt::layer().with_writer(|| Stderr).log_internal_errors(false);
    let layer = match format {
        LogFormat::Text => layer.event_format(Plain).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).with_target(false).with_span_list(false).boxed(),
    };
    // Libraries' logs may hold credentials and request bodies.
    let ours = Targets::new().with_target("alluvium", Level::INFO);
    // It fails only if logging has been started already.
    let _ = tracing::subscriber::set_global_default(Registry::default().with(layer.with_filter(ours)));
}

/// Users' text with its control characters spelled out, so that it cannot forge a line or drive
/// the terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::new();
    for character in text.chars() {
        if character.is_control() { safe.extend(character.escape_default()) } else { safe.push(character) }
    }
    safe
}

struct Plain;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Plain {
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut writer: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let mut message = String::new();
        // The one kind of span names a pipeline.
        for span in context.event_scope().into_iter().flatten() {
            message.extend(span.extensions().get::<FormattedFields<N>>().map(|fields| format!("{fields}: ")));
        }
        event.record(&mut |_: &tracing::field::Field, value: &dyn fmt::Debug| message += &format!("{value:?}"));
        let label = match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        };
        writeln!(writer, "{label}{}", printable(&message))
    }
}

struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let safe = redact(&String::from_utf8_lossy(line));
        progress::above_bar(|| io::stderr().write_all(safe.as_bytes())).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
