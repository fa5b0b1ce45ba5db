//! JMESPath with kafka-delta-ingest's functions.

use std::sync::LazyLock;

use chrono::DateTime;
use jmespath::functions::{ArgumentType, CustomFunction, Signature};
use jmespath::{Context, ErrorReason, JmespathError, Rcvar, Runtime, Variable};

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut runtime = Runtime::new();
    runtime.register_builtin_functions();
    super::comparison::register(&mut runtime);
    define(&mut runtime, "substr", 3, "a string and two counts", |arguments| {
        let count = |index: usize| usize::try_from(whole(&arguments[index])?).ok();
        Some(Variable::String(arguments[0].as_string()?.chars().skip(count(1)?).take(count(2)?).collect()))
    });
    for (name, micros) in
        [("epoch_seconds_to_iso8601", 1_000_000), ("epoch_millis_to_iso8601", 1000), ("epoch_micros_to_iso8601", 1)]
    {
        define(&mut runtime, name, 1, "a whole number that is a time", move |arguments| {
            let time = DateTime::from_timestamp_micros(whole(&arguments[0])?.checked_mul(micros)?)?;
            Some(Variable::String(time.to_rfc3339_opts(chrono::SecondsFormat::AutoSi, true)))
        });
    }
    define(&mut runtime, "epoch_millis_to_micro", 1, "a whole number that is a time", |arguments| {
        Some(Variable::Number(whole(&arguments[0])?.checked_mul(1000)?.into()))
    });
    runtime
});

fn whole(value: &Variable) -> Option<i64> {
    let Variable::Number(number) = value else { return None };
    number
        .as_i64()
        .or_else(|| number.as_f64().filter(|real| real.fract() == 0.0 && real.abs() < 9e15).map(|real| real as i64))
}

/// A null gives a null, so that a message without the field is not a bad one.
fn define(
    runtime: &mut Runtime,
    name: &'static str,
    arity: usize,
    takes: &'static str,
    body: impl Fn(&[Rcvar]) -> Option<Variable> + Send + Sync + 'static,
) {
    let call = move |arguments: &[Rcvar], context: &mut Context| {
        let value = if arguments[0].is_null() { Some(Variable::Null) } else { body(arguments) };
        value
            .map(Rcvar::new)
            .ok_or_else(|| JmespathError::from_ctx(context, ErrorReason::Parse(format!("{name} takes {takes}"))))
    };
    runtime.register_function(
        name,
        Box::new(CustomFunction::new(Signature::new(vec![ArgumentType::Any; arity], None), Box::new(call))),
    );
}
