//! The `alluvium` command: turns flags and variables into settings, and prints results.

mod args;
mod aws;
mod ddl;
mod detach;
mod erase;
mod history;
mod ingest;
mod logging;
mod metrics;
mod options;
mod plan;
mod preview;
mod progress;
mod recipe;
mod redact;
mod redrive;
mod report;
mod restore;
mod rewrite;
mod run;
mod session;
mod show;
mod signals;
mod source;
mod status;
mod upkeep;
mod values;
mod verify;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;

use self::args::{Cli, Command};
pub use self::args::{command, misspelt_variable, variable};
pub use self::logging::LogFormat;
pub use self::options::{PipelineOptions, UpkeepOptions};
pub use self::redact::redact;
pub use self::report::details;
pub use self::session::Session;
pub use self::source::{Address as SourceAddress, SourceOptions, object_settings};

#[cfg(any(test, feature = "fuzz"))]
pub use self::{args::Ingest, run::parse as parse_pipelines};

pub fn main() -> ExitCode {
    let cli = Cli::from_process();
    let format = cli.log_format;
    match cli.command {
        Command::Ingest(arguments) => run_to_exit(format, ingest::run(arguments.completed())),
        Command::Detach(arguments) => run_to_exit(format, detach::run(arguments)),
        Command::Run(arguments) => {
            let file = arguments.read();
            run_to_exit(file.log_format().unwrap_or(format), file.run())
        }
        Command::Redrive(arguments) => run_to_exit(format, redrive::run(*arguments)),
        Command::Rewrite(arguments) => run_to_exit(format, rewrite::run(*arguments)),
        Command::Show(arguments) => {
            PRINTS_ROWS.store(true, Ordering::Relaxed);
            run_to_exit(format, show::run(arguments))
        }
        Command::History(arguments) => run_to_exit(format, history::run(arguments)),
        Command::Verify(arguments) => run_to_exit(format, verify::run(arguments)),
        Command::Erase(arguments) => run_to_exit(format, erase::run(arguments)),
        Command::Restore(arguments) => run_to_exit(format, restore::run(arguments)),
        Command::Status(arguments) => run_to_exit(format, status::run(arguments)),
        Command::Optimize(arguments) => run_to_exit(format, upkeep::optimize(arguments)),
        Command::Vacuum(arguments) => run_to_exit(format, upkeep::vacuum(arguments)),
        Command::Plan(arguments) => run_to_exit(format, async { plan::run(arguments) }),
        Command::Completions { shell } => run_to_exit(format, async { completions(shell) }),
    }
}

/// For local files and name look-ups. The allocator keeps pages for each thread, so memory grows with their number.
const FILE_THREADS: usize = 6;

/// Runs a program's work with logging, and reports its failure.
pub fn run_to_exit(log_format: LogFormat, work: impl Future<Output = Result<()>>) -> ExitCode {
    logging::start(log_format);
    let outcome = tokio::runtime::Builder::new_multi_thread()
        .on_thread_park(crate::runtime::allocator::give_back_if_due)
        .max_blocking_threads(FILE_THREADS)
        .enable_all()
        .build()
        .map_err(Into::into)
        .and_then(|runtime| {
            let outcome = runtime.block_on(work);
            // A thread may be blocked on a pipe for good, and MongoDB's driver panics if its tasks end out of order.
            std::mem::forget(runtime);
            outcome
        });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut args::command::<Cli>(), "alluvium", &mut script);
    print(&script).map(drop)
}

/// A table's rows are data and no message, so they are printed exactly.
static PRINTS_ROWS: AtomicBool = AtomicBool::new(false);

/// Writes to stdout. False once nobody reads it, as after `| head`.
fn print(text: impl AsRef<[u8]>) -> Result<bool> {
    let is_message = !PRINTS_ROWS.load(Ordering::Relaxed);
    let safe = is_message.then(|| redact::redact_given(&String::from_utf8_lossy(text.as_ref())));
    match std::io::stdout()
        .write_all(safe.as_ref().map_or(text.as_ref(), String::as_bytes))
        .and_then(|()| std::io::stdout().flush())
    {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        other => Ok(other.map(|()| true)?),
    }
}

/// Exits with status 2 if options cannot be used together.
fn exit_on(conflict: Option<&str>) {
    if let Some(conflict) = conflict {
        exit_with(conflict)
    }
}

fn exit_with(mistake: &str) -> ! {
    exit_for(&clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, format!("{mistake}\n")))
}

/// Prints help, or wrong usage. clap repeats the words that it refuses, and one may be a URL.
fn exit_for(error: &clap::Error) -> ! {
    let words = error.render().to_string();
    let safe = redact::redact(&words);
    if !error.use_stderr() || safe == words {
        error.exit()
    }
    // The status tells of the mistake even if nobody reads stderr.
    let _ = std::io::stderr().write_all(safe.as_bytes());
    std::process::exit(error.exit_code())
}
