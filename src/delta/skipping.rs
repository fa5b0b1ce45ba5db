//! What the log says of the values in a file, so that a reader need not open it.

use serde_json::Value;

use super::Definition;
use super::log::actions::Add;
use crate::model::{Column, Type};

impl Definition {
    /// The least and the greatest value at a path, as JSON has them. Text may have been cut short.
    pub fn bounds(&self, file: &Add, stats: &Value, path: &[String]) -> Option<[Value; 2]> {
        let kind = &Column::at(&self.columns, path)?.kind;
        let is_text = matches!(kind, Type::String | Type::Date);
        if !is_text && !matches!(kind, Type::Byte | Type::Short | Type::Integer | Type::Long | Type::Double) {
            return None;
        }
        let steps = (1..=path.len()).map(|length| Column::at(&self.columns, &path[..length]));
        let steps = steps.collect::<Option<Vec<_>>>()?;
        if let [only] = steps[..]
            && self.is_partition(only)
        {
            let text = file.partition_values.get(self.physical_name(only))?.as_deref()?;
            let value = if is_text { text.into() } else { Value::Number(text.parse().ok()?) };
            return Some([value.clone(), value]);
        }
        let bound = |side: &str| steps.iter().try_fold(&stats[side], |at, step| at.get(self.physical_name(step)));
        Some([bound("minValues")?.clone(), bound("maxValues")?.clone()])
    }
}
