//! A server's address: libpq's URL, its variables and its password file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::percent_decode_str;

/// Each with the variable that stands for it.
const PARAMETERS: [(&str, &str); 16] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("application_name", "PGAPPNAME"),
    ("options", "PGOPTIONS"),
    ("auth", ""),
];
/// libpq's, and of no use here: these are always set as a mirror needs them.
const PASSED_OVER: [&str; 9] = [
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_count",
    "tcp_user_timeout",
    "client_encoding",
    "target_session_attrs",
    "gssencmode",
    "replication",
];
const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];

/// The parameters that the URL gives.
#[derive(Clone)]
pub struct Address(BTreeMap<&'static str, String>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding {
    Disable,
    Prefer,
    Require,
}

#[derive(Clone)]
pub struct Host {
    /// A name, or the folder of a socket.
    pub name: String,
    pub address: Option<String>,
    pub port: u16,
    pub password: Option<String>,
}

/// An address with all that variables and defaults add.
#[derive(Clone)]
pub struct Target {
    pub hosts: Vec<Host>,
    pub db: String,
    pub user: String,
    pub uses_iam: bool,
    pub ssl_mode: SslMode,
    /// `None` leaves it to the system's.
    pub authorities: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub binding: Binding,
    pub timeout: Duration,
    pub application: String,
    pub options: Option<String>,
}

impl Address {
    /// `None` if the text is no PostgreSQL URL. No error repeats a piece of it, which may be of a password.
    pub fn parse(text: &str) -> Option<Result<Self, String>> {
        let rest = text.strip_prefix("postgres://").or(text.strip_prefix("postgresql://"))?;
        Some(Self::parse_rest(rest))
    }

    fn parse_rest(rest: &str) -> Result<Self, String> {
        const FORM: &str =
            "write postgres://USER@HOST:PORT/DATABASE, with any of @ / ? % in a password as %40 %2F %3F %25";
        let decode = |text: &str| percent_decode_str(text).decode_utf8().map(String::from).map_err(|_| FORM.to_owned());
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, db) = rest.split_once('/').unwrap_or((rest, ""));
        let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let split = |host| match str::rsplit_once(host, ':').filter(|(_, port)| !port.contains(']')) {
            Some((name, port)) => (name.trim_matches(['[', ']']), port),
            None => (host.trim_matches(['[', ']']), ""),
        };
        let (names, ports): (Vec<_>, Vec<_>) = hosts.split(',').map(split).unzip();
        if db.contains('@') || ports.iter().any(|port| !port.is_empty() && port.parse::<u16>().is_err()) {
            return Err(FORM.to_owned());
        }
        let mut given = BTreeMap::new();
        let (names, ports) = (names.join(","), ports.join(","));
        for (name, value) in
            [("host", &*names), ("port", &ports), ("dbname", db), ("user", user), ("password", password)]
        {
            given.insert(name, decode(value)?);
        }
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').ok_or(FORM)?;
            match PARAMETERS.iter().find(|(known, _)| *known == name) {
                Some((name, _)) => drop(given.insert(name, decode(value)?)),
                None if PASSED_OVER.contains(&name) => {}
                None => {
                    let known = PARAMETERS.map(|(name, _)| name).join(", ");
                    return Err(format!("it has a parameter that is none of {known}"));
                }
            }
        }
        given.retain(|_, value| !value.is_empty());
        Ok(Self(given))
    }

    pub fn resolve(&self, variable: impl Fn(&str) -> Option<String>) -> Result<Target> {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let get = |name: &str| {
            let (_, stand_in) = PARAMETERS.iter().find(|(known, _)| *known == name)?;
            self.0.get(name).cloned().or_else(|| Some(stand_in).filter(|it| !it.is_empty()).and_then(|it| variable(it)))
        };
        let at_home = |file: &str| Some(Path::new(&variable("HOME")?).join(file)).filter(|path| path.exists());
        let file = |name: &str, usual: &str| get(name).map(PathBuf::from).or_else(|| at_home(usual));
        let list = |name: &str| Vec::from_iter(get(name).unwrap_or_default().split(',').map(str::to_owned));
        let user = get("user")
            .or_else(|| variable("USER"))
            .context("the URL names no user; write postgres://USER@HOST/DATABASE")?;
        let db = get("dbname").unwrap_or_else(|| user.clone());

        let passwords =
            file("passfile", ".pgpass").and_then(|path| std::fs::read_to_string(path).ok()).unwrap_or_default();
        let (addresses, ports, mut hosts) = (list("hostaddr"), list("port"), Vec::new());
        for (index, name) in list("host").into_iter().enumerate() {
            let port = match ports.get(index).unwrap_or(&ports[0]).as_str() {
                "" => 5432,
                port => port.trim().parse().ok().context("the port is not a number; check the URL and PGPORT")?,
            };
            let address = addresses.get(index).filter(|address| !address.is_empty()).cloned();
            let socket = SOCKET_FOLDERS.into_iter().find(|it| Path::new(it).join(format!(".s.PGSQL.{port}")).exists());
            let name = Some(name).filter(|name| !name.is_empty()).or(address.clone());
            let name = name.unwrap_or_else(|| socket.unwrap_or("localhost").to_owned());
            let listed = if name.starts_with('/') { "localhost" } else { &name };
            let password = get("password").or_else(|| password_in(&passwords, [listed, &port.to_string(), &db, &user]));
            hosts.push(Host { name, address, port, password });
        }
        let uses_iam = match get("auth").as_deref() {
            None => hosts.iter().all(|host| host.password.is_none() && host.name.contains(".rds.amazonaws.com")),
            Some("iam") => true,
            Some("password") => false,
            Some(_) => bail!("auth must be iam or password"),
        };

        let authorities = file("sslrootcert", ".postgresql/root.crt");
        let is_system = authorities.as_deref() == Some(Path::new("system"));
        let ssl_mode = match get("sslmode").as_deref() {
            Some("disable") => SslMode::Disable,
            None if is_system => SslMode::VerifyFull,
            Some("require") | None if get("sslrootcert").is_some() => SslMode::VerifyCa,
            Some("require") if authorities.is_some() => SslMode::VerifyCa,
            Some("require") => SslMode::Require,
            None | Some("allow" | "prefer") if uses_iam => SslMode::Require,
            None | Some("allow" | "prefer") => SslMode::Prefer,
            Some("verify-ca") => SslMode::VerifyCa,
            Some("verify-full") => SslMode::VerifyFull,
            Some(_) => bail!("sslmode must be disable, allow, prefer, require, verify-ca or verify-full"),
        };
        ensure!(
            !uses_iam || ssl_mode != SslMode::Disable,
            "an IAM token is sent only under TLS; leave out sslmode=disable"
        );
        let binding = match get("channel_binding").as_deref() {
            Some("disable") => Binding::Disable,
            None | Some("prefer") => Binding::Prefer,
            Some("require") => Binding::Require,
            Some(_) => bail!("channel_binding must be disable, prefer or require"),
        };
        let seconds = get("connect_timeout").map(|text| text.trim().parse::<u32>()).transpose();
        let seconds = seconds.ok().context("connect_timeout must be a number of seconds")?.filter(|it| *it > 0);
        Ok(Target {
            hosts,
            db,
            user,
            uses_iam,
            ssl_mode,
            authorities: authorities.filter(|_| !is_system),
            identity: file("sslcert", ".postgresql/postgresql.crt").zip(file("sslkey", ".postgresql/postgresql.key")),
            binding,
            timeout: Duration::from_secs(seconds.unwrap_or(20).into()),
            application: get("application_name").unwrap_or_else(|| "alluvium".to_owned()),
            options: get("options"),
        })
    }
}

/// From the first line of `host:port:database:user:password` that matches.
fn password_in(file: &str, wanted: [&str; 4]) -> Option<String> {
    file.lines().filter(|line| !line.starts_with('#')).find_map(|line| {
        let (mut fields, mut signs) = (vec![String::new()], line.chars());
        while let Some(sign) = signs.next() {
            match sign {
                ':' if fields.len() < 5 => fields.push(String::new()),
                '\\' => fields.last_mut()?.extend(signs.next()),
                _ => fields.last_mut()?.push(sign),
            }
        }
        let matches = fields.iter().zip(wanted).all(|(field, wanted)| field == "*" || field == wanted);
        fields.into_iter().nth(4).filter(|_| matches)
    })
}

impl std::fmt::Display for Host {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.name.contains(':') {
            write!(f, "[{}]:{}", self.name, self.port)
        } else {
            write!(f, "{}:{}", self.name, self.port)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(url: &str) -> Target {
        let variable = |name: &str| (name == "PGPORT").then(|| "6000".to_owned());
        Address::parse(url).unwrap().unwrap().resolve(variable).unwrap()
    }

    #[test]
    fn a_url_is_read_as_libpq_reads_it() {
        let target = resolve("postgresql://a%40b:p:w%2F@one:1,[::1]/my%20db?sslmode=verify-full&keepalives=1");
        assert_eq!((&*target.user, &*target.db, target.ssl_mode), ("a@b", "my db", SslMode::VerifyFull));
        assert_eq!(Vec::from_iter(target.hosts.iter().map(Host::to_string)), ["one:1", "[::1]:5432"]);
        assert_eq!(target.hosts[1].password.as_deref(), Some("p:w/"));
        assert_eq!(resolve("postgres:///shop?host=%2Frun&user=u").hosts[0].to_string(), "/run:6000");
        let hosted = resolve("postgres://u@shop.abc.eu-west-1.rds.amazonaws.com/shop");
        assert_eq!((hosted.uses_iam, hosted.ssl_mode), (true, SslMode::Require));
        for url in ["postgres://u:se/cret@host/db", "postgres://u:se?cret@host/db", "postgres://host/db?secret=1"] {
            assert!(Address::parse(url).unwrap().is_err_and(|words| !words.contains("cret")), "{url}");
        }
    }

    #[test]
    fn the_first_matching_line_of_a_password_file_holds() {
        let file = "# note\nother:*:*:*:no\nhost:5432:*:u:a\\:b:c\n*:*:*:*:later";
        assert_eq!(password_in(file, ["host", "5432", "db", "u"]).as_deref(), Some("a:b:c"));
        assert_eq!(password_in("host:5432:db:u", ["host", "5432", "db", "u"]), None);
    }
}
