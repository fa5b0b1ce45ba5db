//! What the driver's errors mean for a mirror.

use anyhow::anyhow;
use mongodb::error::{Error, ErrorKind};

use crate::source::database::Outage;

const UNAUTHORIZED: i32 = 13;
const AUTHENTICATION_FAILED: i32 = 18;
pub const NO_SUCH_COLLECTION: i32 = 26;
const NO_SUCH_STREAM: i32 = 136;
/// Atlas has a code of its own for a missing right.
const ATLAS_REFUSAL: i32 = 8000;
const HISTORY_LOST: i32 = 286;
pub const TOO_LARGE: i32 = 10334;
/// The server has stepped down, is shutting down, cannot be reached by `mongos`, has lost a cursor or a snapshot, or
/// has had a collection dropped under a query.
const PASSING: [i32; 27] = [
    6, 7, 26, 43, 50, 63, 89, 91, 112, 133, 134, 150, 175, 189, 202, 234, 237, 239, 246, 262, 9001, 10107, 11600,
    11601, 11602, 13435, 13436,
];

/// The oplog no longer reaches the position.
#[derive(Debug)]
pub struct RolledOff;

impl std::fmt::Display for RolledOff {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the oplog no longer reaches the position")
    }
}

impl std::error::Error for RolledOff {}

pub fn code(error: &Error) -> Option<i32> {
    if let ErrorKind::Command(command) = &*error.kind { Some(command.code) } else { None }
}

/// `db` is the URL's database, if it names one.
pub fn explain(error: Error, name: &str, db: Option<&str>) -> anyhow::Error {
    let role = db.map_or("{role: \"readAnyDatabase\", db: \"admin\"}".to_owned(), |db| {
        format!("{{role: \"read\", db: {db:?}}}")
    });
    let log_in = || {
        anyhow!("{name} refused the user or the password; check both, and authSource, the database that has the user")
    };
    match &*error.kind {
        ErrorKind::Authentication { .. } => log_in(),
        ErrorKind::Command(command) => match command.code {
            AUTHENTICATION_FAILED => log_in(),
            UNAUTHORIZED | ATLAS_REFUSAL if command.message.contains("requires authentication") => {
                anyhow!("{name} needs a user; write mongodb://USER:PASSWORD@HOST/DATABASE")
            }
            UNAUTHORIZED | ATLAS_REFUSAL => anyhow!(
                "the user may not list, read and watch the collections of {name}; run: db.grantRolesToUser(USER, [{role}])"
            ),
            NO_SUCH_STREAM if command.message.contains("modifyChangeStreams") => anyhow!(
                "{name} has its change streams off; run: db.adminCommand({{modifyChangeStreams: 1, database: {:?}, collection: \"\", enable: true}})",
                db.unwrap_or_default()
            ),
            HISTORY_LOST | NO_SUCH_STREAM => RolledOff.into(),
            code if PASSING.contains(&code) || error.contains_label("ResumableChangeStreamError") => {
                Outage::error(format!("{name} has broken off: {}", command.code_name))
            }
            code => anyhow!("{name} answered with error {code}, {}: {}", command.code_name, command.message),
        },
        ErrorKind::ServerSelection { message, .. } => {
            // Its words go on to describe every server, and only the last cause is of use.
            let cause = message.rsplit_once("Kind: ").map_or("it has no primary", |(_, rest)| rest);
            let cause = cause.split(", labels").next().unwrap_or_default();
            let words = format!("cannot reach {name}: {cause}; check the address, replicaSet, tls and the network");
            Outage { words, is_unreachable: true }.into()
        }
        kind @ (ErrorKind::Io(_) | ErrorKind::ConnectionPoolCleared { .. } | ErrorKind::DnsResolve { .. }) => {
            Outage { words: format!("cannot reach {name}: {kind}"), is_unreachable: true }.into()
        }
        kind => anyhow!("cannot read {name}: {kind}"),
    }
}
