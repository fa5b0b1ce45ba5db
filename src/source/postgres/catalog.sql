-- All that a mirror needs to know of a database's tables, as one JSON value from one snapshot. It takes no table's lock.
-- $1 is the publication. The words in braces stand for what not every version has.
with recursive publication as (
    select * from pg_catalog.pg_publication where pubname = $1
), root as (
    select c.*, n.nspname, r.oid as listed, {columns} as listed_columns, {filter} as filter
    from pg_catalog.pg_class c
    join pg_catalog.pg_namespace n on n.oid = c.relnamespace
    left join pg_catalog.pg_publication_rel r on r.prrelid = c.oid and r.prpubid = (select oid from publication)
    where c.relkind in ('r', 'p') and c.relpersistence <> 't' and c.oid >= 16384 and n.nspname <> 'information_schema'
      and (r.oid is not null or (not c.relispartition and not exists (
          select from pg_catalog.pg_depend
          where classid = 'pg_catalog.pg_class'::regclass and objid = c.oid and deptype = 'e')))
), tree (root, id, kind) as (
    select oid, oid, relkind from root
    union all
    select tree.root, c.oid, c.relkind
    from tree join pg_catalog.pg_inherits i on i.inhparent = tree.id join pg_catalog.pg_class c on c.oid = i.inhrelid
    where tree.kind = 'p'
), key as (
    select i.indrelid as id, json_agg(json_build_object(
        'is_primary', i.indisprimary, 'is_identity', i.indisreplident,
        'columns', array(
            select a.attname from unnest(i.indkey::int2[]) with ordinality k (number, place)
            join pg_catalog.pg_attribute a on a.attrelid = i.indrelid and a.attnum = k.number
            where k.place <= i.indnkeyatts order by k.place))) as keys
    from pg_catalog.pg_index i
    where (i.indisprimary or i.indisreplident) and i.indimmediate and i.indisvalid and i.indrelid >= 16384
    group by 1
), leaf as (
    select tree.root, json_agg(json_build_object(
        'id', c.oid::int8, 'schema', n.nspname, 'name', c.relname, 'file', c.relfilenode::int8,
        'identity', c.relreplident, 'keys', coalesce(key.keys, '[]'),
        'is_logged', c.relkind = 'r' and c.relpersistence = 'p',
        'is_readable', has_schema_privilege(n.oid, 'usage') and has_table_privilege(c.oid, 'select') is not false,
        'hides_rows', c.relrowsecurity and row_security_active(c.oid)) order by c.oid) as leaves
    from tree join pg_catalog.pg_class c on c.oid = tree.id join pg_catalog.pg_namespace n on n.oid = c.relnamespace
    left join key on key.id = c.oid
    where tree.kind <> 'p' group by 1
), missing as (
    select tree.root, a.attname, min(array_to_string(a.attmissingval, '')) as value
    from tree join pg_catalog.pg_attribute a on a.attrelid = tree.id where a.atthasmissing group by 1, 2
), attribute as (
    select a.attrelid as root, array_agg(distinct a.atttypid) as types, json_agg(json_build_object(
        'number', a.attnum, 'name', a.attname, 'type_id', a.atttypid::int8, 'modifier', a.atttypmod,
        'generated', a.attgenerated, 'version', a.xmin::text::int8, 'missing', missing.value) order by a.attnum) as columns
    from root join pg_catalog.pg_attribute a on a.attrelid = root.oid
    left join missing on missing.root = root.oid and missing.attname = a.attname
    where a.attnum > 0 and not a.attisdropped group by 1
), used (id) as (
    select unnest(types) from attribute
    union
    select greatest(t.typbasetype, t.typelem) from used join pg_catalog.pg_type t on t.oid = used.id
)
select json_build_object(
    'snapshot', pg_current_snapshot()::text,
    'money_scale', scale(1::money::numeric),
    'version', current_setting('server_version_num')::int,
    'publication', (select json_build_object(
        'id', oid::int8, 'is_owned', pg_has_role(pubowner, 'usage'), 'uses_roots', pubviaroot,
        'is_complete', pubinsert and pubupdate and pubdelete and pubtruncate,
        'has_generated', {generated}) from publication),
    'types', (select json_object_agg(t.oid::int8, json_build_object(
        'name', t.typname, 'kind', t.typtype, 'base', t.typbasetype::int8, 'modifier', t.typtypmod,
        'item', case when t.typinput = 'pg_catalog.array_in'::regproc then t.typelem::int8 end,
        'delimiter', ascii(t.typdelim::text),
        'labels', array(select hashtext(enumlabel) from pg_catalog.pg_enum where enumtypid = t.oid order by oid)))
        from used join pg_catalog.pg_type t on t.oid = used.id),
    'tables', (select json_agg(json_build_object(
        'id', root.oid::int8, 'schema', nspname, 'name', relname, 'is_partitioned', relkind = 'p',
        'is_partition', relispartition, 'last_number', relnatts, 'identity', relreplident,
        'membership', coalesce(listed, (select oid from publication where puballtables), {schema})::int8,
        'listed_columns', listed_columns, 'filter', filter, 'other_owner', case when not pg_has_role(relowner, 'usage') then pg_get_userbyid(relowner) end,
        'is_readable', has_schema_privilege(relnamespace, 'usage') and has_table_privilege(root.oid, 'select') is not false,
        'hides_rows', relrowsecurity and row_security_active(root.oid),
        'keys', coalesce(key.keys, '[]'), 'leaves', coalesce(leaf.leaves, '[]'),
        'columns', coalesce(attribute.columns, '[]')) order by root.oid)
        from root left join key on key.id = root.oid left join leaf on leaf.root = root.oid
        left join attribute on attribute.root = root.oid)
)::text
