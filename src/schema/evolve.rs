//! How a table's columns change to follow a source's own schema, and what a rewrite makes of them.
//!
//! A stored column keeps its name and its type, and only notes the ones that it wants. A rewrite grants them.

use super::infer::{Powers, free_name};
use crate::model::{Column, Type, column_name, fold_name};

/// Has `columns` hold what is `incoming`. `room` is how many may be added.
pub fn evolve(columns: &mut Vec<Column>, incoming: &[&Column], powers: Powers, room: &mut usize) {
    let names: foldhash::HashSet<_> = incoming.iter().map(|column| column.field()).collect();
    let (mut taken, mut exact) = (foldhash::HashMap::default(), foldhash::HashMap::default());
    exact.extend(columns.iter().enumerate().map(|(index, column)| (column.field().to_owned(), index)));
    for new in incoming {
        let field = new.field();
        let mut aliases = new.notes.former_names.iter().filter(|alias| !names.contains(alias.as_str()));
        let own = exact.get(field).copied().or_else(|| Column::find(columns, field));
        let found = own.or_else(|| aliases.find_map(|alias| Column::find(columns, alias)).filter(|_| powers.follows));
        let is_anothers = |index: &usize| {
            let first = taken.get(index).copied().or(names.get(columns[*index].field()).copied());
            first.is_some_and(|first| first != field)
        };
        match found.filter(|index| !is_anothers(index)) {
            Some(index) => {
                taken.insert(index, field);
                if own.is_none() {
                    columns[index].notes_mut().wanted_name = Some(column_name(field));
                }
                follow(&mut columns[index], new, powers, room);
            }
            None if *room == 0 || (found.is_some() && !powers.follows) => {}
            None => {
                let mut column = added(new, free_name(field, columns.iter()), powers, room);
                if powers.follows {
                    let free = |alias: &&String| !names.contains(alias.as_str());
                    column.notes_mut().former_names = new.notes.former_names.iter().filter(free).cloned().collect();
                }
                exact.insert(field.to_owned(), columns.len());
                taken.insert(columns.len(), field);
                columns.push(column);
            }
        }
    }
}

fn added(new: &Column, name: String, powers: Powers, room: &mut usize) -> Column {
    *room = room.saturating_sub(1);
    let mut column = Column { nullable: new.nullable, ..Column::for_field(new.field(), name, new.kind.clone()) };
    column.notes_mut().is_typed = true;
    match &mut column.kind {
        Type::Struct(members) => {
            members.clear();
            evolve(members, &Vec::from_iter(new.kind.children()), powers, &mut { usize::MAX });
        }
        kind => kind.children_mut().iter_mut().for_each(|it| *it = added(it, it.name.clone(), powers, &mut 0)),
    }
    column
}

fn follow(column: &mut Column, new: &Column, powers: Powers, room: &mut usize) {
    let is_waiting = column.notes.wanted_type.is_some();
    match (&mut column.kind, &new.kind) {
        _ if !powers.follows => {}
        (Type::Struct(columns), Type::Struct(incoming)) if !is_waiting => {
            evolve(columns, &Vec::from_iter(incoming), powers, room)
        }
        (Type::Array(item), Type::Array(new)) if !is_waiting => follow(item, new, powers, room),
        (Type::Map(entry), Type::Map(new)) if !is_waiting => follow(&mut entry[1], &new[1], powers, room),
        // Either holds the other's objects.
        (Type::Struct(_), Type::Map(_)) | (Type::Map(_), Type::Struct(_)) | (Type::Variant(_), _) => {}
        (kind, _) if new.notes.counts_time && kind.integer_digits().is_some() && !column.notes.is_typed => {}
        (kind, _) if new.notes.is_any_json && !kind.is_primitive() => {}
        _ if column.notes.is_fixed => {}
        _ => {
            let joined = Some(join(column.wanted_kind(), &new.kind));
            let joined = joined.filter(|kind| !column.notes.too_narrow.contains(kind)).unwrap_or(Type::String);
            if joined != *column.wanted_kind() {
                (column.notes_mut().wanted_type, column.notes_mut().is_typed) = (Some(joined), true);
            }
        }
    }
}

/// The narrowest type that holds the values of both. A double holds most 64-bit integers, and a rewrite
/// finds out about the rest.
pub fn join(a: &Type, b: &Type) -> Type {
    let digits = |kind: &Type| match kind {
        Type::Decimal { precision, scale } => Some((precision - scale, *scale)),
        kind => Some((kind.integer_digits()?, 0)),
    };
    let wider = |narrow: &Type, wide: &Type| match (narrow, wide) {
        _ if narrow == wide => Some(wide.clone()),
        (Type::Void, _) | (Type::Date, Type::Timestamp | Type::TimestampNtz) => Some(wide.clone()),
        (Type::TimestampNtz, Type::Timestamp) | (Type::Byte | Type::Short, Type::Float) => Some(wide.clone()),
        (Type::Byte | Type::Short | Type::Integer | Type::Long | Type::Float, Type::Float | Type::Double)
        | (Type::Decimal { precision: ..=15, .. }, Type::Float | Type::Double) => Some(Type::Double),
        _ if let Some((narrow, digits)) = narrow.integer_digits().zip(wide.integer_digits()) => {
            (narrow < digits).then(|| wide.clone())
        }
        (_, Type::Decimal { .. }) => {
            let ((whole, scale), (other_whole, other_scale)) = digits(narrow).zip(digits(wide))?;
            Type::decimal(whole.max(other_whole) + scale.max(other_scale), scale.max(other_scale))
        }
        _ => None,
    };
    wider(a, b).or_else(|| wider(b, a)).unwrap_or(Type::String)
}

/// Grants what the columns that are not `stored` want, since no file has them. Has those that are ask for their
/// rescued values, if `has_rescued` and these may be readable by now.
pub fn reconcile(columns: &mut [Column], stored: &[Column], has_rescued: bool) {
    for (index, column) in columns.iter_mut().enumerate() {
        let old = stored.get(index);
        if let Some(old) = old.map(|old| &old.notes).filter(|_| has_rescued) {
            let has_unit = old.time_unit.is_none() && !old.reads_micros && column.notes.time_unit.is_some();
            if has_unit || (old.date_order.is_none() && column.notes.date_order.is_some()) {
                column.notes_mut().wants_rescued = true;
            }
        } else if old.is_none() && column.notes.awaits_rewrite() {
            // Its former type stays noted, since a table with no rows may have markers that were hashed by it.
            grant(column);
        }
        reconcile(column.kind.children_mut(), old.map_or(&[], |old| old.kind.children()), has_rescued);
    }
}

fn grant(column: &mut Column) {
    if let Some(kind) = column.notes_mut().wanted_type.take() {
        let former = std::mem::replace(&mut column.kind, kind);
        column.notes_mut().former_types.extend(Some(former).filter(Type::is_primitive));
    }
    if let Some(name) = column.notes_mut().wanted_name.take() {
        let former = std::mem::replace(&mut column.name, name.clone());
        let notes = column.notes_mut();
        notes.former_names.retain(|earlier| fold_name(earlier) != fold_name(&name));
        // A field that shares its folded name with another is found only by its exact one.
        notes.field.take_if(|field| column_name(field) == former);
        notes.former_names.push(former);
        (notes.is_gone, notes.successor) = (false, None);
    }
    column.notes_mut().wants_rescued = false;
}

/// The columns with all that they want. Those that come to have one name are merged.
pub fn granted(columns: &[Column]) -> Vec<Column> {
    let successor = |index: usize| {
        let name = fold_name(columns[index].notes.wanted_name.as_ref()?);
        let has_it = |other: &Column| other.notes.wanted_name.is_none() && fold_name(&other.name) == name;
        let wants_it = |other: &Column| other.notes.wanted_name.as_ref().is_some_and(|it| fold_name(it) == name);
        columns.iter().position(has_it).or_else(|| columns.iter().position(wants_it)).filter(|other| *other != index)
    };
    let mut all: Vec<_> = columns.to_vec();
    for (index, into) in (0..columns.len()).filter_map(|index| Some((index, successor(index)?))) {
        let (old, powers) = (&columns[index], Powers { adds: true, follows: true, settles_units: false });
        follow(&mut all[into], &Column::new("", old.wanted_kind().clone()), powers, &mut { usize::MAX });
        all[into].notes_mut().former_names.extend(old.notes.former_names.iter().chain([&old.name]).cloned());
    }
    let kept = all.into_iter().enumerate().filter(|(index, _)| successor(*index).is_none());
    let granted = |(_, mut column): (usize, Column)| {
        grant(&mut column);
        match &mut column.kind {
            Type::Struct(members) => *members = granted(members),
            kind => {
                let children = granted(kind.children());
                kind.children_mut().clone_from_slice(&children);
            }
        }
        column
    };
    kept.map(granted).collect()
}

/// Has a column want the next type, since the one that it wanted does not hold all that is stored.
pub fn escalate(column: &mut Column) {
    let notes = column.notes_mut();
    notes.wanted_type = match notes.wanted_type.take() {
        Some(Type::Map(entry)) if entry[1].kind != Type::String => Some(Type::map(Type::String, Type::String)),
        Some(kind) if kind.is_primitive() && kind != Type::String => {
            notes.too_narrow.push(kind.clone());
            let is_next = kind == Type::Double && !notes.too_narrow.contains(&Type::WIDE_FRACTION);
            if notes.is_typed { Some(Type::String) } else { is_next.then_some(Type::WIDE_FRACTION) }
        }
        _ => {
            notes.is_fixed = true;
            None
        }
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_types_join_in_the_narrowest_that_holds_both() {
        let kind = |name: &str| Type::primitive(name).unwrap();
        for (a, b, both) in [
            ("integer", "long", "long"),
            ("byte", "short", "short"),
            ("short", "float", "float"),
            ("integer", "float", "double"),
            ("float", "double", "double"),
            ("float", "float", "float"),
            ("decimal(6,2)", "decimal(12,4)", "decimal(12,4)"),
            ("decimal(10,0)", "decimal(6,4)", "decimal(14,4)"),
            ("integer", "decimal(6,2)", "decimal(12,2)"),
            ("decimal(6,2)", "double", "double"),
            ("decimal(20,2)", "double", "string"),
            ("decimal(38,0)", "decimal(6,2)", "string"),
            ("date", "timestamp", "timestamp"),
            ("integer", "string", "string"),
            ("boolean", "integer", "string"),
        ] {
            assert_eq!([join(&kind(a), &kind(b)), join(&kind(b), &kind(a))], [kind(both), kind(both)], "{a} and {b}");
        }
    }
}
