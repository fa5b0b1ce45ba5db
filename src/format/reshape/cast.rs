//! The changes of type that a whole column can undergo at once, with every value kept.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef, ListArray, MapArray, StructArray, make_array, new_null_array};
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::DataType;

use crate::model::{Column, Type, arrow_fields};

/// The indices of the old columns that go into each new one.
pub fn sources(from: &[Column], to: &[Column]) -> Vec<Vec<usize>> {
    let mut sources = vec![Vec::new(); to.len()];
    for (index, old) in from.iter().enumerate() {
        let name = old.notes.wanted_name.as_ref().unwrap_or(&old.name);
        if let Some(new) = to.iter().position(|new| new.name.to_lowercase() == name.to_lowercase()) {
            sources[new].push(index);
        }
    }
    sources
}

/// `None` if the values must be read one by one.
pub fn member(values: &[ArrayRef], from: &[Column], sources: &[usize], to: &Column, rows: usize) -> Option<ArrayRef> {
    match sources {
        [] => Some(new_null_array(to.arrow_field().data_type(), rows)),
        [only] => widen(&values[*only], &from[*only].kind, to),
        _ => None,
    }
}

fn widen(values: &ArrayRef, from: &Type, to: &Column) -> Option<ArrayRef> {
    let (wanted, nulls) = (to.arrow_field().data_type().clone(), values.nulls().cloned());
    let is_exact = match (from, &to.kind, &wanted) {
        (Type::Struct(old), Type::Struct(new), DataType::Struct(fields)) => {
            let member =
                |(sources, new): (Vec<_>, _)| member(values.as_struct().columns(), old, &sources, new, values.len());
            let members = sources(old, new).into_iter().zip(new).map(member).collect::<Option<_>>()?;
            return Some(Arc::new(
                StructArray::try_new_with_length(fields.clone(), members, nulls, values.len()).ok()?,
            ));
        }
        (Type::Array(old), Type::Array(new), DataType::List(item)) => {
            let list = values.as_list::<i32>();
            let items = widen(list.values(), &old.kind, new)?;
            return Some(Arc::new(ListArray::try_new(item.clone(), list.offsets().clone(), items, nulls).ok()?));
        }
        (Type::Map(old), Type::Map(new), DataType::Map(entry, is_sorted)) => {
            let map = values.as_map();
            let sides = vec![widen(map.keys(), &old[0].kind, &new[0])?, widen(map.values(), &old[1].kind, &new[1])?];
            let entries = StructArray::try_new(arrow_fields(&new[..]), sides, None).ok()?;
            return Some(Arc::new(
                MapArray::try_new(entry.clone(), map.offsets().clone(), entries, nulls, *is_sorted).ok()?,
            ));
        }
        _ if *values.data_type() == wanted => return Some(values.clone()),
        (Type::Long, Type::Double, _) => {
            values.as_primitive::<Int64Type>().values().iter().all(|value| value.unsigned_abs() <= 1 << 53)
        }
        (Type::Decimal { scale: old, .. }, Type::Decimal { scale: new, .. }, _) => old <= new,
        (Type::Date, Type::Timestamp | Type::TimestampNtz, _) | (Type::Boolean, Type::String, _) => true,
        (_, new, _) => {
            from.integer_digits().is_some()
                && (new.integer_digits().is_some() || matches!(new, Type::Double | Type::Decimal { .. } | Type::String))
        }
    };
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    is_exact.then(|| cast_with_options(values, &wanted, &strict).ok()).flatten()
}

/// The column with its fields' own names wherever a struct is to become a map or text.
pub fn with_field_names(from: &Column, to: Option<&Type>) -> Column {
    let mut column = from.clone();
    let is_kept = to.is_some_and(|to| std::mem::discriminant(to) == std::mem::discriminant(&from.kind));
    let (new, is_struct) =
        (to.filter(|_| is_kept).map_or(&[][..], Type::children), matches!(from.kind, Type::Struct(_)));
    for (index, child) in column.kind.children_mut().iter_mut().enumerate() {
        let counterpart = if is_struct { Column::find(new, &child.name) } else { Some(index) };
        *child = with_field_names(child, counterpart.and_then(|index| new.get(index)).map(|new| &new.kind));
        if is_struct && !is_kept {
            child.name = child.field().to_owned();
        }
    }
    column
}

/// The same values under the names of the column's fields.
pub fn relabelled(values: ArrayRef, column: &Column) -> Result<ArrayRef> {
    let (kind, data) = (column.arrow_field().data_type().clone(), values.to_data());
    if *values.data_type() == kind {
        return Ok(values);
    }
    let entry = [Column::new("", Type::Struct(column.kind.children().to_vec()))];
    let inner = if matches!(column.kind, Type::Map(_)) { &entry[..] } else { column.kind.children() };
    let mut children = Vec::new();
    for (child, column) in data.child_data().iter().zip(inner) {
        children.push(relabelled(make_array(child.clone()), column)?.to_data());
    }
    Ok(make_array(data.into_builder().data_type(kind).child_data(children).build()?))
}
