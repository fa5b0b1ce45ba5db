//! Rewrites a topic pattern for librdkafka, whose regular expressions are POSIX's and have no `\d` or `(?i)`.
//!
//! The result uses only what POSIX and `regex_lite` read alike, so `--check` and the run find the same topics.

use anyhow::{Result, anyhow, ensure};
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Class, Hir, HirKind, Look, Repetition};

/// Longer than any topic's name, and within POSIX's limit on a count.
const TOO_LONG: u32 = 250;
/// The C library copies what is repeated, and recurses through the copies.
const MOST_COPIES: u64 = 2000;

pub fn posix(pattern: &str) -> Result<String> {
    let parsed = ParserBuilder::new().unicode(false).utf8(false).build().parse(pattern).map_err(|_| {
        anyhow!("the topic pattern {pattern:?} cannot be used; write it in ASCII, as the names of topics are")
    })?;
    ensure!(
        copies(&parsed) <= MOST_COPIES,
        "the topic pattern {pattern:?} is too large for Kafka's client; write + or * in place of its counts"
    );
    let written = write(&parsed).map_err(|refused| {
        anyhow!("the topic pattern {pattern:?} has {refused}, which Kafka's client lacks; name the characters instead")
    })?;
    // Only a leading ^ tells the client that this is a pattern.
    Ok(if written.starts_with('^') { written } else { format!("^.*{written}") })
}

fn copies(hir: &Hir) -> u64 {
    let inside = hir.kind().subs().iter().map(copies).fold(0, u64::saturating_add).max(1);
    match hir.kind() {
        HirKind::Repetition(Repetition { min, max, .. }) => {
            inside.saturating_mul(max.unwrap_or(*min).clamp(1, TOO_LONG).into())
        }
        _ => inside,
    }
}

fn write(hir: &Hir) -> Result<String, &'static str> {
    let parts = || hir.kind().subs().iter().map(write).collect::<Result<Vec<_>, _>>();
    Ok(match hir.kind() {
        HirKind::Empty => "()".to_owned(),
        HirKind::Literal(literal) => literal.0.iter().map(|byte| one_of(|other| other == *byte)).collect(),
        HirKind::Class(Class::Bytes(class)) => {
            one_of(|byte| class.iter().any(|range| (range.start()..=range.end()).contains(&byte)))
        }
        HirKind::Class(Class::Unicode(class)) => {
            one_of(|byte| class.iter().any(|range| (range.start()..=range.end()).contains(&char::from(byte))))
        }
        // A name has no line ends.
        HirKind::Look(Look::Start | Look::StartLF | Look::StartCRLF) => "^".to_owned(),
        HirKind::Look(Look::End | Look::EndLF | Look::EndCRLF) => "$".to_owned(),
        // These go beyond POSIX, but Linux's C libraries have them.
        HirKind::Look(Look::WordAscii) if cfg!(target_os = "linux") => r"\b".to_owned(),
        HirKind::Look(Look::WordAsciiNegate) if cfg!(target_os = "linux") => r"\B".to_owned(),
        HirKind::Look(Look::WordStartAscii) if cfg!(target_os = "linux") => r"\<".to_owned(),
        HirKind::Look(Look::WordEndAscii) if cfg!(target_os = "linux") => r"\>".to_owned(),
        HirKind::Look(_) => return Err("a kind of word boundary"),
        HirKind::Repetition(Repetition { min, max, .. }) => {
            let max = max.filter(|max| *max < TOO_LONG).map(|max| max.to_string()).unwrap_or_default();
            format!("({}){{{},{max}}}", parts()?.concat(), TOO_LONG.min(*min))
        }
        HirKind::Capture(_) | HirKind::Concat(_) => parts()?.concat(),
        HirKind::Alternation(_) => format!("({})", parts()?.join("|")),
    })
}

/// Matches those characters of a topic's name that are wanted.
fn one_of(is_wanted: impl Fn(u8) -> bool) -> String {
    // The dash comes last, where it stands for itself.
    let all = (b'0'..=b'9').chain(b'A'..=b'Z').chain(b'a'..=b'z').chain(*b"_.-");
    let wanted: String = all.filter(|byte| is_wanted(*byte)).map(char::from).collect();
    match wanted.len() {
        // No name has this one.
        0 => "#".to_owned(),
        1 if wanted != "." => wanted,
        _ => format!("[{wanted}]"),
    }
}
