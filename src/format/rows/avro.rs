//! Walks one Avro record and its columns side by side.
//!
//! It takes only what plainly fits. A record with a new field or a misfit is spelled as JSON instead, so
//! that inference, conversion and rescue have one set of rules.

use super::MESSAGE_CELLS;
use crate::format::avro::container::sized;
use crate::format::avro::{Node, Token, for_each_item, token};
use crate::model::{TimeUnit, Type};
use crate::schema::{Builder, Fields, Found, Values};

pub struct Reader<'a, 'c> {
    pub rest: &'a [u8],
    pub cells: &'c mut usize,
}

impl<'a> Reader<'a, '_> {
    /// After `None`, the row is half written.
    pub fn record(&mut self, node: &'a Node, columns: &mut Fields, row: usize) -> Option<()> {
        let token = token(node, &mut self.rest)?;
        self.fields(token, columns, row)
    }

    fn fields(&mut self, record: Token<'a>, columns: &mut Fields, row: usize) -> Option<()> {
        let (Token::Record(fields), mut previous) = (record, columns.start()) else { return None };
        for field in fields {
            let predicted = columns.predict(previous, &field.padded).map(|(index, _)| Found::Column(index));
            match predicted.unwrap_or_else(|| columns.find(previous, &field.quoted, field.name.as_bytes(), row)) {
                Found::Column(index) => {
                    self.value(&field.node, &mut columns.builders[index], row)?;
                    previous = index;
                }
                Found::Unknown => matches!(token(&field.node, &mut self.rest)?, Token::Null).then_some(())?,
                Found::Taken => return None,
            }
        }
        Some(())
    }

    #[inline(always)]
    fn value(&mut self, node: &'a Node, builder: &mut Builder, row: usize) -> Option<()> {
        builder.seek(row);
        if builder.is_strict {
            return None;
        }
        let is_stored = match (token(node, &mut self.rest)?, &builder.column.kind) {
            (Token::Null, _) => true,
            (Token::Text(bytes), Type::String) | (Token::Bytes(bytes), Type::Binary) => builder.push_bytes(bytes),
            (Token::Integer(value), Type::Long | Type::Integer | Type::Short | Type::Byte)
            | (Token::Date(value), Type::Date) => builder.push_integer(value),
            (Token::Timestamp(number, unit), Type::Timestamp | Type::TimestampNtz) => {
                builder.push_integer(unit.micros(number)?)
            }
            (Token::Boolean(value), Type::Boolean) => builder.push_boolean(value),
            (Token::Double(value), Type::Double) => builder.push_real(value),
            (Token::Float(value), Type::Float) => builder.push_real(value.into()),
            (Token::Decimal(bytes @ [first, ..], own), Type::Decimal { scale, .. })
                if own == u32::from(*scale) && bytes.len() <= 16 =>
            {
                let sign = if *first >= 0x80 { -1 } else { 0 };
                builder.push_decimal(bytes.iter().fold(sign, |value, byte| value << 8 | i128::from(*byte)))
            }
            (holder @ (Token::Record(_) | Token::Array(_) | Token::Map(_)), _) => {
                return self.container(holder, builder, row).map(|()| builder.nulls.push_value());
            }
            (Token::Recursion(_) | Token::Branch(..), _) => false,
            (other, Type::String) => builder.push_bytes(other.spell().0.as_bytes()),
            _ => false,
        };
        is_stored.then_some(())
    }

    fn container(&mut self, holder: Token<'a>, builder: &mut Builder, row: usize) -> Option<()> {
        let (item, offsets, children) = match (holder, &mut builder.values, &builder.column.kind) {
            (_, Values::Struct(columns), Type::Struct(_)) => {
                self.fields(holder, columns, row)?;
                return columns.required.iter().all(|index| columns.builders[*index].has_value(row)).then_some(());
            }
            (Token::Array(item), Values::Repeated { offsets, children }, Type::Array(_))
            | (Token::Map(item), Values::Repeated { offsets, children }, Type::Map(_)) => (item, offsets, children),
            _ => return None,
        };
        let ((values, keys), cells) = (children.split_last_mut()?, &mut *self.cells);
        for_each_item(&mut self.rest, |rest| {
            if let [keys] = keys {
                keys.push_text(sized(rest)?, TimeUnit::default()).then_some(())?;
            }
            *cells += values.leaves;
            let (index, mut reader) = (values.len(), Reader { rest, cells });
            reader.value(item, values, index)?;
            *rest = reader.rest;
            let is_allowed = (values.column.nullable || values.len() > index) && *cells <= MESSAGE_CELLS;
            is_allowed.then(|| values.pad(index + 1))
        })?;
        offsets.push(values.len() as i32);
        Some(())
    }
}
