//! Keeps the credentials and query strings of URLs out of all text that leaves the program.
//!
//! A message may quote a whole URL, which is known by its form, or the piece of one that a parser
//! choked on, which is not. So the secrets of the URLs that the program was given are also kept, and
//! looked for by their text.

use std::ops::Range;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

const MASK: &str = "***";
/// How our own hints spell credentials.
const EXAMPLE: &str = "USER:PASSWORD";
/// Where parsers cut a URL.
const DELIMITERS: [char; 9] = ['/', ':', '@', '?', '#', '&', '=', ',', ';'];
/// Of a secret with more pieces, longer runs of them are looked for only as the whole.
const RUN_PIECES: usize = 8;
/// A query's shorter values are settings, such as `true`.
const TOKEN_BYTES: usize = 8;

#[derive(Default)]
struct Secrets {
    /// `user:password@` and `?query`, each with its replacement.
    whole: Vec<(String, String)>,
    /// Runs of their pieces, the longest first.
    pieces: Vec<String>,
}

static SECRETS: LazyLock<Mutex<Secrets>> = LazyLock::new(|| {
    let mut secrets = Secrets::default();
    for text in std::env::args_os().chain(std::env::vars_os().map(|(_, value)| value)) {
        secrets.learn(&text.to_string_lossy());
    }
    Mutex::new(secrets)
});

fn secrets() -> MutexGuard<'static, Secrets> {
    SECRETS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For a setting that is neither an argument nor a variable.
pub fn learn(setting: &str) {
    secrets().learn(setting);
}

/// An error or a log line, without the secrets of any URL.
pub fn redact(message: &str) -> String {
    secrets().redact(message)
}

/// A command's result, without the secrets of the URLs that were given. Other text stays exact.
pub fn redact_given(result: &str) -> String {
    secrets().without_whole(result)
}

fn is_database(scheme: &str) -> bool {
    ["postgres", "postgresql", "mongodb", "mongodb+srv"].iter().any(|known| scheme.ends_with(known))
}

/// Whether a database's parameters have one that holds a secret.
fn names_a_secret(text: &str) -> bool {
    ["password", "authmechanismproperties"].iter().any(|name| text.to_lowercase().contains(name))
}

/// Where the credentials and the query are in what follows `scheme://`. A password may have any
/// character unescaped, so the credentials run to the last `@`.
fn secret_spans(scheme: &str, rest: &str) -> [Range<usize>; 2] {
    // An object's key may have an `@` or a `?` of its own, and so may a pattern of topics.
    let has_keys = ["s3", "s3a", "file"].iter().any(|known| scheme.ends_with(known));
    // A database's user is no token, and its parameters are settings that messages must name.
    if is_database(scheme) && !names_a_secret(rest) && !rest.rsplit_once('@').is_some_and(|it| it.0.contains(':')) {
        return [0..0, rest.len()..rest.len()];
    }
    let is_plain = |host: &str| !host.contains([':', '@']);
    let at = rest.rfind('@').filter(|_| !has_keys || !rest.split('/').next().is_some_and(is_plain));
    let is_query = |start: &usize| {
        rest[*start..].contains('=') || !(has_keys || scheme.ends_with("kafka") || rest[..*start].ends_with(';'))
    };
    let query_after = |from: usize| rest[from..].find(['?', '#', ';']).map(|start| from + start + 1).filter(is_query);
    match (at, query_after(0)) {
        // The `@` may be in the query, or the `?` in the password.
        (Some(at), Some(start)) if start <= at && rest[start..at].contains('=') => [0..at, at + 1..rest.len()],
        (Some(at), _) => [0..at, query_after(at).unwrap_or(rest.len())..rest.len()],
        (None, start) => [0..0, start.unwrap_or(rest.len())..rest.len()],
    }
}

/// `user:password@host` or `host/path?name=value`.
fn is_address_with_secret(text: &str) -> bool {
    let is_host = |text: &str| {
        let host = text.split([':', '/', '?', ',']).next().unwrap_or_default();
        !host.is_empty() && host.chars().all(|sign| sign.is_alphanumeric() || "-._".contains(sign))
    };
    let has_password =
        text.rsplit_once('@').is_some_and(|(user, host)| user.contains(':') && !user.contains(' ') && is_host(host));
    let has_query = text
        .split_once('?')
        .is_some_and(|(place, query)| is_host(place) && !place.contains([' ', '[']) && query.contains('='));
    has_password || has_query
}

/// The text as it is, as `{:?}` or JSON quotes it, and as both do.
fn spellings(text: &str) -> [String; 3] {
    let escaped = |text: &str| {
        let quoted = format!("{text:?}");
        quoted[1..quoted.len() - 1].to_owned()
    };
    [escaped(&escaped(text)), escaped(text), text.to_owned()]
}

impl Secrets {
    fn learn(&mut self, setting: &str) {
        let (scheme, rest) = match setting.split_once("://") {
            Some(url) => url,
            // An address whose scheme was forgotten.
            None => {
                match setting.strip_prefix("--").and_then(|option| Some(option.split_once('=')?.1)).unwrap_or(setting) {
                    value if is_address_with_secret(value) => ("", value),
                    _ => return,
                }
            }
        };
        let [credentials, query] = secret_spans(scheme, rest);
        if !credentials.is_empty() {
            let text = &rest[credentials];
            self.whole.extend(spellings(text).map(|text| (format!("{text}@"), format!("{MASK}@"))));
            // A name that comes with a password is an everyday word, unless it is as long as a token.
            let user = text
                .split_once(':')
                .map(|(user, _)| user)
                .filter(|user| user.len() < 2 * TOKEN_BYTES || is_database(scheme));
            self.learn_pieces(text, |piece| Some(piece) != user && (text.contains(':') || piece.len() >= TOKEN_BYTES));
        }
        if !query.is_empty() {
            let (sign, text) = (&rest[query.start - 1..query.start], &rest[query]);
            self.whole.extend(spellings(text).map(|text| (format!("{sign}{text}"), format!("{sign}{MASK}"))));
            if !is_database(scheme) || names_a_secret(text) {
                self.learn_pieces(text, |piece| piece.len() >= TOKEN_BYTES);
            }
        }
        self.pieces.sort_by(|a, b| b.len().cmp(&a.len()).then_with(|| a.cmp(b)));
        self.pieces.dedup();
    }

    fn learn_pieces(&mut self, secret: &str, is_secret: impl Fn(&str) -> bool) {
        let cuts = || secret.match_indices(DELIMITERS).map(|(at, _)| at);
        let ends: Vec<_> = cuts().chain([secret.len()]).collect();
        for (index, start) in [0].into_iter().chain(cuts().map(|at| at + 1)).enumerate() {
            let runs = ends[index..].iter().take(RUN_PIECES).map(|end| &secret[start..*end]);
            let runs = runs.filter(|run| run.contains(char::is_alphanumeric) && is_secret(run));
            self.pieces.extend(runs.flat_map(spellings));
        }
    }

    fn without_whole(&self, text: &str) -> String {
        self.whole.iter().fold(text.to_owned(), |text, (secret, mask)| text.replace(secret, mask))
    }

    fn redact(&self, message: &str) -> String {
        let message = without_urls_secrets(&self.without_whole(message));
        self.pieces.iter().fold(message, |message, piece| without_piece(&message, piece))
    }
}

/// A piece counts where it stands as in a URL or in quotes, since a password may be a plain word too.
fn without_piece(message: &str, piece: &str) -> String {
    let is_edge = |sign: char| DELIMITERS.contains(&sign) || matches!(sign, '"' | '\'' | '\\');
    let (mut safe, mut copied) = (String::new(), 0);
    for (start, _) in message.match_indices(piece) {
        let (before, after) = (&message[..start], &message[start + piece.len()..]);
        let is_whole = !before.ends_with(char::is_alphanumeric) && !after.starts_with(char::is_alphanumeric);
        if is_whole && (before.ends_with(is_edge) || after.starts_with('@') || piece.contains(DELIMITERS)) {
            safe.extend([&message[copied..start], MASK]);
            copied = start + piece.len();
        }
    }
    safe + &message[copied..]
}

/// Covers the URLs that come from elsewhere, such as an AWS profile, and those that a library has respelled.
fn without_urls_secrets(message: &str) -> String {
    let mut safe = String::new();
    for word in message.split_inclusive([' ', '\n', '"']) {
        let Some((scheme, rest)) = word.split_once("://") else {
            safe += word;
            continue;
        };
        let url = rest.trim_end_matches([' ', '\n', '"', '\\', '\'', ';', ':', ',', '.', ')']);
        safe.extend([scheme, "://"]);
        let mut copied = 0;
        for span in
            secret_spans(scheme, url).into_iter().filter(|span| !span.is_empty() && url[span.clone()] != *EXAMPLE)
        {
            safe.extend([&rest[copied..span.start], MASK]);
            copied = span.end;
        }
        safe += &rest[copied..];
    }
    safe
}

#[cfg(test)]
mod tests {
    use super::Secrets;

    #[test]
    fn only_a_urls_secrets_are_masked() {
        for (message, expected) in [
            ("at https://u:p/a#b?c@host:1/x; check it", "at https://***@host:1/x; check it"),
            ("(http://token@host/x?sig=1&b=2): no", "(http://***@host/x?***): no"),
            ("jdbc:sqlserver://host:9;user=u;password=p is", "jdbc:sqlserver://host:9;*** is"),
            ("write https://USER:PASSWORD@HOST:PORT", "write https://USER:PASSWORD@HOST:PORT"),
            ("http://host/x?user=a@b&sig=1", "http://***@***"),
            (r#"{"message":"\"s3://key:a/b@lake/t\" is"}"#, r#"{"message":"\"s3://***@lake/t\" is"}"#),
            ("s3://lake/team@corp/t?x and kafka://b:9092/^a?b", "s3://lake/team@corp/t?x and kafka://b:9092/^a?b"),
        ] {
            assert_eq!(Secrets::default().redact(message), expected);
        }
    }

    #[test]
    fn an_address_needs_no_scheme_and_other_settings_are_left_alone() {
        let mut secrets = Secrets::default();
        ["host:9/q?token=hunter2pw", "ssh://git@example.com", "m:join('',[a,'@example.com'"]
            .iter()
            .for_each(|text| secrets.learn(text));
        assert_eq!(
            secrets.redact("host:9/q?token=hunter2pw ./git/a m:join('',[a,'@example.com'"),
            "host:9/q?*** ./git/a m:join('',[a,'@example.com'"
        );
    }

    #[test]
    fn a_password_that_is_a_plain_word_is_masked_only_where_it_is_quoted() {
        let mut secrets = Secrets::default();
        secrets.learn("--lookup=mongodb://alluvium:table@host");
        assert_eq!(secrets.redact(r#"alluvium has no table "table""#), r#"alluvium has no table "***""#);
    }
}
