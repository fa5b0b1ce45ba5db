//! The Lambda function: the same pipeline, run for one flush an invocation.

pub mod event;
mod function;
mod metrics;
mod settings;

use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow, ensure};
use lambda_runtime::{Diagnostic, LambdaEvent, service_fn};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use self::function::Function;
use self::settings::Settings;
use crate::cli::{LogFormat, redact, run_to_exit};

/// The runtime client panics without these.
const RUNTIME_VARIABLES: [&str; 4] = [
    "AWS_LAMBDA_RUNTIME_API",
    "AWS_LAMBDA_FUNCTION_NAME",
    "AWS_LAMBDA_FUNCTION_MEMORY_SIZE",
    "AWS_LAMBDA_FUNCTION_VERSION",
];

pub fn main() -> ExitCode {
    let settings = Settings::from_environment();
    let log_format = settings.as_ref().map_or(LogFormat::Text, |settings| settings.options.log_format);
    run_to_exit(log_format, async { serve(settings?).await })
}

async fn serve(settings: Settings) -> Result<()> {
    let function = &Mutex::new(Function::start(settings).await?);
    for name in RUNTIME_VARIABLES {
        ensure!(
            std::env::var(name).is_ok(),
            "{name} is not set; this program runs inside AWS Lambda, and `alluvium ingest` runs elsewhere"
        );
    }
    let handler = service_fn(|event: LambdaEvent<Box<RawValue>>| async move {
        handle(&mut *function.lock().await, event).await.map_err(|error| {
            tracing::error!("{error:#}");
            Diagnostic { error_type: "NotLanded".to_owned(), error_message: redact(&format!("{error:#}")) }
        })
    });
    lambda_runtime::run(handler).await.map_err(|error| anyhow!("cannot reach the Lambda runtime: {error}"))
}

/// Any message that is not stored makes this an error. A list of failures would be ignored, and its
/// messages deleted, by a mapping that lacks `ReportBatchItemFailures`.
async fn handle(function: &mut Function, event: LambdaEvent<Box<RawValue>>) -> Result<Value> {
    let remaining = event.context.deadline().duration_since(SystemTime::now()).unwrap_or(Duration::ZERO);
    let trigger = event::parse(&event.payload)?;
    drop(event);
    function.invoke(trigger, remaining).await?;
    Ok(json!({"batchItemFailures": []}))
}
