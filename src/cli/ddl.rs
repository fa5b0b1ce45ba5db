//! `--schema` and `--partition-by`, in Spark's spelling.

use crate::model::{Column, Derivation, Partition, TimePart, Type, column_name, fold_name};

const MAX_NESTING: usize = 20;

type Parse<T> = Result<T, String>;

/// Parses `id long not null, total decimal(12,2), tags array<string>`.
pub fn columns(text: &str) -> Parse<Vec<Column>> {
    let mut parser = Parser { rest: text, depth: 0 };
    let mut columns = parser.columns()?;
    columns.iter_mut().for_each(|column| column.visit(&mut |column| column.notes_mut().is_fixed = true));
    parser.end().map(|()| columns)
}

/// Parses `region, day=date(ts)`.
pub fn partitions(text: &str) -> Parse<Vec<Partition>> {
    let mut parser = Parser { rest: text, depth: 0 };
    let partitions = parser.list(Parser::partition, |partition| &partition.column)?;
    parser.end().map(|()| partitions)
}

struct Parser<'a> {
    rest: &'a str,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn expected<T>(&self, what: &str) -> Parse<T> {
        match self.rest.trim() {
            "" => Err(format!("expected {what} at the end")),
            rest => Err(format!("expected {what} at {:?}", rest.chars().take(30).collect::<String>())),
        }
    }

    fn end(&self) -> Parse<()> {
        if self.rest.trim().is_empty() { Ok(()) } else { self.expected("a comma") }
    }

    fn eat(&mut self, token: &str) -> bool {
        let rest = self.rest.trim_start();
        let found = rest.get(..token.len()).is_some_and(|start| start.eq_ignore_ascii_case(token));
        if found {
            self.rest = &rest[token.len()..];
        }
        found
    }

    fn require(&mut self, token: &str) -> Parse<()> {
        if self.eat(token) { Ok(()) } else { self.expected(&format!("'{token}'")) }
    }

    fn word(&mut self, what: &str) -> Parse<&'a str> {
        let rest = self.rest.trim_start();
        let length = rest.find(|c: char| c.is_whitespace() || ",:<>()=.`\"".contains(c)).unwrap_or(rest.len());
        if length == 0 {
            return self.expected(what);
        }
        self.rest = &rest[length..];
        Ok(&rest[..length])
    }

    fn name(&mut self) -> Parse<String> {
        let Some(quote) = ["`", "\""].into_iter().find(|quote| self.eat(quote)) else {
            return self.word("a column's name").map(column_name);
        };
        let Some((name, rest)) = self.rest.split_once(quote) else {
            return self.expected(&format!("a closing {quote}"));
        };
        self.rest = rest;
        Ok(column_name(name))
    }

    fn list<T>(&mut self, item: fn(&mut Self) -> Parse<T>, name: fn(&T) -> &str) -> Parse<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            let next = item(self)?;
            if items.iter().any(|earlier| fold_name(name(earlier)) == fold_name(name(&next))) {
                return Err(format!("{:?} is named twice", name(&next)));
            }
            items.push(next);
        }
        Ok(items)
    }

    fn columns(&mut self) -> Parse<Vec<Column>> {
        self.list(Self::column, |column| &column.name)
    }

    fn column(&mut self) -> Parse<Column> {
        let name = self.name()?;
        if self.eat(".") {
            return Err(format!(
                "write a nested column as {name} struct<field: type>, or put a name that has a dot in backticks"
            ));
        }
        self.eat(":");
        let column = Column::new(name, self.kind()?);
        if self.eat("not") { self.require("null").map(|()| column.not_null()) } else { Ok(column) }
    }

    fn kind(&mut self) -> Parse<Type> {
        let word = self.word("a type")?.to_ascii_lowercase();
        Ok(match word.as_str() {
            "bool" => Type::Boolean,
            "tinyint" => Type::Byte,
            "smallint" => Type::Short,
            "int" => Type::Integer,
            "bigint" => Type::Long,
            "real" => Type::Float,
            "timestamp_ltz" => Type::Timestamp,
            "varchar" | "char" => self.numbers().map(|_| Type::String)?,
            "decimal" | "dec" | "numeric" => {
                let numbers = self.numbers()?;
                let digits = |index: usize, default: u8| numbers.get(index).map_or(Some(default), |number| u8::try_from(*number).ok());
                let kind = digits(0, 10).zip(digits(1, 0)).and_then(|(precision, scale)| Type::decimal(precision, scale));
                kind.filter(|_| numbers.len() <= 2).ok_or("a decimal is decimal(precision,scale), with 1 to 38 digits and no more than that after the point")?
            }
            "array" | "map" | "struct" => self.nested(&word)?,
            other => Type::primitive(other).filter(|kind| *kind != Type::Void).ok_or_else(|| {
                format!(
                    "{other:?} is not a type; use boolean, byte, short, int, long, float, double, decimal(p,s), string, binary, date, \
                     timestamp, timestamp_ntz, array<...>, map<...> or struct<...>"
                )
            })?,
        })
    }

    fn numbers(&mut self) -> Parse<Vec<u32>> {
        let mut numbers = Vec::new();
        while self.eat(if numbers.is_empty() { "(" } else { "," }) {
            numbers.push(self.word("a number")?.parse().or_else(|_| self.expected("a number"))?);
        }
        if numbers.is_empty() { Ok(numbers) } else { self.require(")").map(|()| numbers) }
    }

    fn nested(&mut self, word: &str) -> Parse<Type> {
        self.require("<")?;
        self.depth += 1;
        if self.depth > MAX_NESTING {
            return Err(format!("types may be nested at most {MAX_NESTING} deep"));
        }
        let kind = match word {
            "array" => Type::array(self.kind()?),
            "struct" => Type::Struct(self.columns()?),
            _ => {
                let key = Some(self.kind()?).filter(Type::is_primitive).ok_or("a map's keys must be plain values")?;
                self.require(",")?;
                Type::map(key, self.kind()?)
            }
        };
        self.depth -= 1;
        self.require(">").map(|()| kind)
    }

    fn partition(&mut self) -> Parse<Partition> {
        let column = self.name()?;
        if self.eat("(") {
            let of = self.rest.split(')').next().unwrap_or_default().trim().to_owned();
            // Iceberg's days(ts) is the date.
            let (name, part) = match column.to_ascii_lowercase().trim_end_matches('s') {
                part @ ("year" | "month" | "hour") => (part.to_owned(), part.to_owned()),
                _ => ("day".to_owned(), "date".to_owned()),
            };
            return Err(format!("give the derived column a name, as in {name}={part}({of})"));
        }
        if !self.eat("=") {
            return Ok(Partition { column, derivation: None });
        }
        let part = match self.word("a function")?.to_ascii_lowercase().as_str() {
            "date" => TimePart::Date,
            "year" => TimePart::Year,
            "month" => TimePart::Month,
            "day" => TimePart::Day,
            "hour" => TimePart::Hour,
            other => return Err(format!("{other:?} is not a function; use date, year, month, day or hour")),
        };
        self.require("(")?;
        let mut of = vec![self.name()?];
        while self.eat(".") {
            of.push(self.name()?);
        }
        if fold_name(&of[0]) == fold_name(&column) {
            return Err(format!("{column:?} cannot be derived from itself; give the partition column another name"));
        }
        self.require(")").map(|()| Partition { column, derivation: Some(Derivation { part, of }) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spark_spellings_are_read() {
        let text =
            "ID BIGINT NOT NULL, `unit price`: Decimal( 12, 2 ), s struct<a: array<int>, m map<string,varchar(9)>>";
        let columns = columns(text).unwrap();
        assert!(!columns[0].nullable);
        assert_eq!(
            Type::Struct(columns).to_string(),
            "struct<ID:long,unit_price:decimal(12,2),s:struct<a:array<integer>,m:map<string,string>>>"
        );
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, words) in [
            ("id", "expected a type at the end"),
            ("id lung", "\"lung\" is not a type"),
            ("a int b int", "expected a comma at \"b int\""),
            ("a int, A long", "named twice"),
            ("a decimal(50,2)", "1 to 38 digits"),
            ("a array<int", "expected '>'"),
            ("a.b int", "a struct<"),
        ] {
            assert!(columns(text).unwrap_err().contains(words), "{text}");
        }
        assert!(partitions("date(ts)").unwrap_err().contains("day=date(ts)"));
    }
}
