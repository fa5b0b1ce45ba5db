//! Which of a stream's tables are wanted, and the settings that some of them have to themselves.

use std::sync::Arc;

use anyhow::{Result, bail};

use crate::format::{Naming, Pattern, Route};
use crate::sink::TableOptions;

#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub include: Vec<Pattern>,
    pub exclude: Vec<Pattern>,
    /// The first that matches holds.
    pub options: Vec<(Pattern, Arc<TableOptions>)>,
}

impl Selection {
    /// What has no name at all is wanted, so that it becomes a dead letter and not a loss.
    pub fn wants(&self, route: &Route) -> bool {
        let any = |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.matches(route));
        route.table.is_none() || ((self.include.is_empty() || any(&self.include)) && !any(&self.exclude))
    }

    /// Whether a message with these tables' events is wanted. `None` if their names do not settle it.
    pub fn judge(&self, namings: &[Naming]) -> Option<bool> {
        let judge = |naming: &Naming| {
            let any = |patterns: &[Pattern]| {
                let verdicts: Vec<_> = patterns.iter().map(|pattern| pattern.judge(naming)).collect();
                if verdicts.contains(&Some(true)) { Some(true) } else { (!verdicts.contains(&None)).then_some(false) }
            };
            match (naming, if self.include.is_empty() { Some(true) } else { any(&self.include) }, any(&self.exclude)) {
                (Naming::Full(route), ..) => Some(self.wants(route)),
                (_, Some(false), _) | (_, _, Some(true)) => Some(false),
                (_, Some(true), Some(false)) => Some(true),
                _ => None,
            }
        };
        namings.iter().map(judge).reduce(|a, b| a.filter(|_| a == b))?
    }

    /// Fails rather than land a table that `--exclude` may have been meant to keep out.
    pub fn check_near_misses(&self, route: &Route) -> Result<()> {
        match self.exclude.iter().find_map(|pattern| pattern.near_miss(route)).filter(|_| self.wants(route)) {
            Some(pattern) => bail!(
                "--exclude {pattern:?} matches only the last part of {:?}; write '*.{pattern}' for tables, or '{pattern}.*' for databases",
                route.full_name().unwrap_or_default()
            ),
            None => Ok(()),
        }
    }

    pub fn is_narrowing(&self) -> bool {
        !self.include.is_empty() || !self.exclude.is_empty()
    }

    pub fn options_of(&self, route: &Route) -> Option<&Arc<TableOptions>> {
        self.options.iter().find(|(pattern, _)| pattern.matches(route)).map(|(_, options)| options)
    }
}
