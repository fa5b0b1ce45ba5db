//! The lengths of Spark's `char` and `varchar` columns, which a Delta schema has only as metadata.

use std::ops::Range;

use super::{Builder, Fields, STEP, Values};
use crate::model::{Column, Type};

/// The column's type in Spark's SQL, if it has such a type anywhere in it.
const SPARK_TYPE: &str = "__CHAR_VARCHAR_TYPE_STRING";

/// For each limited column, the indices that lead to it and its most characters.
#[derive(Default)]
pub struct Lengths(Vec<(Vec<usize>, usize)>);

impl Lengths {
    pub fn of(columns: &[Column]) -> Self {
        let mut lengths = Self::default();
        for (index, column) in columns.iter().enumerate() {
            lengths.find(column, &mut vec![index], None);
        }
        lengths
    }

    /// `given` has a limit or none for each string that is still to come in an outer column's type.
    fn find(&mut self, column: &Column, path: &mut Vec<usize>, given: Option<&mut std::vec::IntoIter<Option<usize>>>) {
        let mut own =
            column.metadata.get(SPARK_TYPE).and_then(|kind| kind.as_str()).filter(|_| given.is_none()).map(limits);
        let mut given = given.or(own.as_mut());
        if column.kind == Type::String {
            self.0.extend(given.and_then(|limits| limits.next()?).map(|limit| (path.clone(), limit)));
            return;
        }
        for (index, child) in column.kind.children().iter().enumerate() {
            path.push(index);
            self.find(child, path, given.as_deref_mut());
            path.pop();
        }
    }

    #[inline]
    pub fn check(&self, fields: &Fields, row: usize) -> Result<(), String> {
        self.0.iter().try_for_each(|(path, limit)| check(&fields.builders[path[0]], &path[1..], row..row + 1, *limit))
    }
}

/// Of the strings in a type such as `map<string,varchar(3)>`, in order.
fn limits(kind: &str) -> std::vec::IntoIter<Option<usize>> {
    let types = kind.split(['<', '>', ',']).filter_map(|part| part.rsplit(':').next()).map(str::trim);
    let limit = |kind: &str| match kind.strip_prefix("varchar(").or(kind.strip_prefix("char(")) {
        Some(rest) => Some(rest.trim_end_matches(')').parse().ok()),
        None => kind.starts_with("string").then_some(None),
    };
    types.filter_map(limit).collect::<Vec<_>>().into_iter()
}

fn check(builder: &Builder, path: &[usize], rows: Range<usize>, limit: usize) -> Result<(), String> {
    rows.filter(|row| builder.has_value(*row)).try_for_each(|row| match (path, &builder.values) {
        ([index, rest @ ..], Values::Struct(fields)) => check(&fields.builders[*index], rest, row..row + 1, limit),
        ([index, rest @ ..], Values::Repeated { offsets, children }) => {
            check(&children[*index], rest, offsets[row] as usize..offsets[row + 1] as usize, limit)
        }
        // As in SQL, spaces at the end do not count.
        _ if String::from_utf8_lossy(builder.bytes(row).unwrap_or_default()).trim_end_matches(' ').chars().count()
            > limit =>
        {
            Err(format!(
                "{:?} is longer than its column's {limit} characters; widen the column, or shorten it with --transform",
                builder.path.replace(STEP, "[]")
            ))
        }
        _ => Ok(()),
    })
}
