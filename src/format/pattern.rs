//! A pattern that chooses tables, and what a message's names say about it.

use wildmatch::WildMatch;

use super::change::Route;

/// With `*` and `?`, on `db.table`. It may also name `schema.table`, `db.schema.table` or the topic, or be
/// exactly a table's name.
#[derive(Clone, Debug)]
pub struct Pattern(WildMatch);

/// What is known of the table that a message is from.
#[derive(Clone)]
pub enum Naming {
    Full(Route),
    /// From Debezium's topic, which has no database where there is a schema, and may be any name at all.
    Topic(Route),
    Nameless,
}

impl std::fmt::Display for Pattern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}", self.0.pattern())
    }
}

impl Pattern {
    pub fn new(text: &str) -> Self {
        Self(WildMatch::new(text))
    }

    pub fn matches(&self, route: &Route) -> bool {
        let within = |parent: &Option<String>| Some(format!("{}.{}", parent.as_ref()?, route.table.as_ref()?));
        let names = [within(&route.db), within(&route.schema), route.full_name(), route.topic.clone()];
        names.iter().flatten().any(|name| self.0.matches(name))
            || (route.db.is_some() && route.table.as_deref() == Some(self.0.pattern().as_str()))
    }

    /// The pattern, if it was likely meant for this table and does not match it, as `audit_*` for `shop.audit_log`.
    pub fn near_miss(&self, route: &Route) -> Option<String> {
        let table = route.table.as_ref().filter(|_| route.db.is_some())?;
        (self.0.matches(table) && !self.matches(route)).then(|| self.0.pattern())
    }

    /// `None` if the names do not settle it.
    pub fn judge(&self, naming: &Naming) -> Option<bool> {
        match naming {
            Naming::Full(route) => Some(self.matches(route)),
            Naming::Topic(route) if self.matches(route) => Some(true),
            Naming::Topic(route) if route.db.is_some() => {
                // If any database's name makes it match, its own first part does.
                let db = self.0.pattern().split('.').next().map(str::to_owned);
                (!self.matches(&Route { db, schema: route.db.clone(), ..route.clone() })).then_some(false)
            }
            Naming::Topic(_) | Naming::Nameless => None,
        }
    }
}
