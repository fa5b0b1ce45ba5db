//! Tells an object whose keys are data, such as ids, from one whose keys are names.

use super::node::{Members, Node, Shape};
use crate::model::{Column, Type};
use crate::schema::numbers::Holders;

/// With this many keys, an object is a map if its values are alike and it brings mostly new keys.
const MANY_KEYS: usize = 200;
/// With this many, one of those two is enough.
const TOO_MANY_KEYS: usize = 500;

pub fn is_candidate(column: &Column) -> bool {
    matches!(column.wanted_kind(), Type::Struct(columns) if columns.len() >= MANY_KEYS) && !column.notes.is_fixed
}

/// The values' node, if an object with so many `valued` keys, of which some are `fresh`, shows that it is a map.
pub fn value_of(members: &Members, valued: usize, fresh: usize, is_table_full: bool) -> Option<Node> {
    let typed = || members.nodes.iter().filter(|node| node.has_type());
    let keys = Some(typed().count()).filter(|keys| *keys >= MANY_KEYS)?;
    let (mut value, mut is_alike) = (Node::unknown("value"), true);
    typed().for_each(|node| is_alike &= absorb(&mut value, node));
    // A first object with many keys may be a wide row.
    let is_growing = fresh * 2 > valued && keys > valued;
    let is_map = match keys {
        _ if is_table_full => true,
        TOO_MANY_KEYS.. => is_alike || is_growing,
        _ => is_alike && is_growing,
    };
    is_map.then_some(value)
}

/// Has `value` hold a member's values too. False if only text holds both.
fn absorb(value: &mut Node, member: &Node) -> bool {
    if matches!(value.shape, Shape::Unknown) {
        value.shape = match &member.shape {
            Shape::Struct(_) => Shape::Struct(Members::default()),
            Shape::Array(_) => Shape::Array(Box::new(Node::unknown("element"))),
            Shape::Map(_) => Shape::Map(Box::new(Node::unknown("value"))),
            plain => plain.clone(),
        };
    }
    match (&mut value.shape, &member.shape) {
        _ if !member.has_type() => return true,
        (Shape::Plain(kind, holders), Shape::Plain(other, others)) => {
            *holders = holders.and(*others);
            if let Some(both) = holders.narrowest().or((kind == other).then(|| other.clone())) {
                *kind = both;
                return true;
            }
        }
        (Shape::Array(item), Shape::Array(other)) | (Shape::Map(item), Shape::Map(other)) => {
            return absorb(item, other);
        }
        (Shape::Struct(all), Shape::Struct(own)) if all.nodes.len() < MANY_KEYS => {
            let absorb_one = |node: &Node| {
                let known = all.exact.get(node.column.field().as_bytes()).copied();
                let index = known.unwrap_or_else(|| all.add_twin(node.column.field()));
                absorb(&mut all.nodes[index], node)
            };
            return own.nodes.iter().map(absorb_one).filter(|is_alike| !is_alike).count() == 0;
        }
        _ => {}
    }
    value.shape = Shape::Plain(Type::String, Holders::default());
    false
}
