//! Sorts what goes wrong with a server into what may pass and what will not, with the cure.

use std::error::Error;

use anyhow::anyhow;

use crate::source::database::Outage;

/// What a server has refused.
#[derive(Debug)]
pub struct Refused {
    pub code: String,
    pub words: String,
}

impl std::fmt::Display for Refused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.words)
    }
}

impl Error for Refused {}

/// A table is no longer as the catalog showed it.
#[derive(Debug)]
pub struct Changed;

impl std::fmt::Display for Changed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a table has changed while it was read")
    }
}

impl Error for Changed {}

pub fn has_code(error: &anyhow::Error, codes: &[&str]) -> bool {
    error.downcast_ref::<Refused>().is_some_and(|refused| codes.contains(&&*refused.code))
}

pub fn refusal(code: &str, message: &str, detail: Option<&str>) -> anyhow::Error {
    let cure = match code {
        "28P01" => "; check the password in the URL, PGPASSWORD or the password file",
        "28000" => "; check the user, sslmode and the server's pg_hba.conf",
        "3D000" => "; check the name at the URL's end",
        "42501" => "; --check names the rights that are missing",
        "53400" => "; raise max_replication_slots, since a copy needs a second slot",
        _ => "",
    };
    let detail = detail.filter(|_| cure.is_empty()).map(|detail| format!(" ({detail})")).unwrap_or_default();
    let refused = Refused { code: code.to_owned(), words: format!("PostgreSQL says: {message}{detail}{cure}") };
    // Lost connections, lack of resources, a shutdown, a deadlock, a lock or a slot that is held, and a table that is
    // dropped under a query of the catalog.
    let may_pass = (["08", "53", "57", "40"].iter().any(|class| code.starts_with(class)) && code != "08P01")
        || ["55006", "55P03"].contains(&code)
        || (code == "XX000" && (message.contains("could not open relation") || message.contains("cache lookup")));
    match may_pass {
        true => Outage::error(refused.words),
        false => refused.into(),
    }
}

pub fn lost(error: impl std::fmt::Display) -> anyhow::Error {
    Outage::error(format!("the connection to PostgreSQL was lost: {error}"))
}

pub fn of_io(error: std::io::Error) -> anyhow::Error {
    match error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
        Some(error) => anyhow!("TLS with PostgreSQL failed: {error}; check sslmode, sslrootcert and the host's name"),
        None => lost(error),
    }
}

pub fn of_client(error: tokio_postgres::Error) -> anyhow::Error {
    if let Some(said) = error.as_db_error() {
        return refusal(said.code().code(), said.message(), said.detail());
    }
    let (words, is_closed) = (error.to_string(), error.is_closed());
    match error.into_source().map(|cause| cause.downcast::<std::io::Error>()) {
        Some(Ok(cause)) => of_io(*cause),
        _ if is_closed => lost(words),
        Some(Err(cause)) if cause.to_string().contains("password missing") => no_password(),
        Some(Err(cause)) => anyhow!("cannot use PostgreSQL: {words}: {cause}; check the URL's parameters"),
        None => anyhow!("cannot use PostgreSQL: {words}"),
    }
}

pub fn no_password() -> anyhow::Error {
    anyhow!("PostgreSQL asks for a password; set PGPASSWORD, or put it in ~/.pgpass")
}
