SELECT pg_catalog.set_config('search_path', '', false);
CREATE TABLE public.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.facts (
    node character varying(253) NOT NULL,
    name character varying(1024) NOT NULL,
    value text NOT NULL
);
CREATE TABLE public.nodes (
    name character varying(253) NOT NULL,
    home character varying(32) NOT NULL,
    seen double precision NOT NULL,
    draining boolean NOT NULL,
    report text NOT NULL
);
CREATE TABLE public.pools (
    id character varying(128) NOT NULL,
    tenant character varying(63) NOT NULL,
    node character varying(253) NOT NULL,
    state character varying(16) NOT NULL,
    created double precision NOT NULL,
    ended double precision,
    hidden boolean NOT NULL,
    handle character varying(64),
    labels text NOT NULL,
    document text NOT NULL
);
CREATE TABLE public.sandboxes (
    id character varying(128) NOT NULL,
    tenant character varying(63) NOT NULL,
    node character varying(253) NOT NULL,
    state character varying(16) NOT NULL,
    created double precision NOT NULL,
    ended double precision,
    hidden boolean NOT NULL,
    handle character varying(64),
    labels text NOT NULL,
    document text NOT NULL,
    pool character varying(63),
    memory double precision,
    cpus double precision,
    gpus double precision
);
CREATE TABLE public.snapshots (
    id character varying(128) NOT NULL,
    tenant character varying(63) NOT NULL,
    node character varying(253) NOT NULL,
    state character varying(16) NOT NULL,
    created double precision NOT NULL,
    ended double precision,
    hidden boolean NOT NULL,
    handle character varying(64),
    labels text NOT NULL,
    document text NOT NULL
);
CREATE TABLE public.templates (
    id character varying(128) NOT NULL,
    tenant character varying(63) NOT NULL,
    node character varying(253) NOT NULL,
    state character varying(16) NOT NULL,
    created double precision NOT NULL,
    ended double precision,
    hidden boolean NOT NULL,
    handle character varying(64),
    labels text NOT NULL,
    document text NOT NULL
);
CREATE TABLE public.volumes (
    tenant character varying(63) NOT NULL,
    name character varying(253) NOT NULL,
    node character varying(253) NOT NULL
);
INSERT INTO public.alembic_version (version_num) VALUES ('1');
INSERT INTO public.facts (node, name, value) VALUES ('*', 'secret', '406cc36768b8b030386889b49a6dfc9a81dd6bc9f4920a1b8c3e286c3ef7d4e7');
INSERT INTO public.facts (node, name, value) VALUES ('', 'private-image 127.0.0.1:36425/private:1', '{"default": "sha256:eea77dd64517f236e13c5010af3f2945e157e0e3a1a7f451d4edd64b56b29921"}');
INSERT INTO public.pools (id, tenant, node, state, created, ended, hidden, handle, labels, document) VALUES ('default/warm', 'default', '', 'Ready', 1798220581.0565646, NULL, false, NULL, '', '{"id":"default/warm","tenant":"default","node":"","created":1798220581.0565646,"changed":1798220581.0565646,"state":"Ready","message":"","metadata":{},"ended":null,"hidden":false,"name":"warm","recipe":{"image":"host","snapshot":null,"entrypoint":null,"env":{"FROM":"pool"},"limits":[null,null,null,null],"gpus":null,"egress":{"default":"deny","rules":[["allow","allowed.test"]]}},"size":{"warm":1,"most":3},"remarks":{"buffer_min":1,"buffer_max":1,"pool_min":0,"pool_max":3}}');
INSERT INTO public.sandboxes (id, tenant, node, state, created, ended, hidden, handle, labels, document, pool, memory, cpus, gpus) VALUES ('607fff4e3d73f02ca492', 'default', '', 'Running', 1798220577.8052506, NULL, false, NULL, '<65a0a0a536beadc822c3bc037ae9fd38>', '{"id":"607fff4e3d73f02ca492","tenant":"default","node":"","created":1798220577.8052506,"changed":1798220578.1526978,"state":"Running","message":"","metadata":{"team":"upgrade"},"ended":null,"hidden":false,"reason":"","order":{"image":"host","snapshot":null,"template":null,"pool":null,"platform":null,"entrypoint":null,"limits":[null,null,64,null],"reserved":[null,null,null,null],"gpus":null,"intercept":false,"secure_access":false,"mounts":[{"source":{"name":"data","create":true,"temporary":false},"path":"/mnt/data","read_only":false,"sub_path":""}],"pre_start":{"name":"preStart","command":["true"],"timeout":60,"schedule":""},"periodic":[{"name":"tick","command":["true"],"timeout":60,"schedule":"@daily"}],"timeout":null,"renew_on_access":null,"nap":{"on_expiry":false,"wakes":false,"keep":null},"home":null,"extensions":{}},"expires":null,"family":"607fff4e3d73f02ca492","retry_key":null,"fingerprint":"","events":[{"time":1798220577.8059492,"scope":"lifecycle","text":"Pending"},{"time":1798220578.1522796,"scope":"lifecycle","text":"Running"}],"output":""}', NULL, NULL, NULL, 0);
INSERT INTO public.sandboxes (id, tenant, node, state, created, ended, hidden, handle, labels, document, pool, memory, cpus, gpus) VALUES ('761a3ba7cdc8cc29764c', 'default', '', 'Terminated', 1798220569.9894671, 1798220576.840891, true, NULL, '', '{"id":"761a3ba7cdc8cc29764c","tenant":"default","node":"","created":1798220569.9894671,"changed":1798220576.840891,"state":"Terminated","message":"it was deleted","metadata":{},"ended":1798220576.840891,"hidden":true,"reason":"user_delete","order":{"image":"127.0.0.1:36425/private:1","snapshot":null,"template":null,"pool":null,"platform":null,"entrypoint":null,"limits":[null,null,null,null],"reserved":[null,null,null,null],"gpus":null,"intercept":false,"secure_access":false,"mounts":[],"pre_start":null,"periodic":[],"timeout":null,"renew_on_access":null,"nap":{"on_expiry":false,"wakes":false,"keep":null},"home":null,"extensions":{}},"expires":null,"family":"761a3ba7cdc8cc29764c","retry_key":null,"fingerprint":"","events":[{"time":1798220570.0153031,"scope":"lifecycle","text":"Pending"},{"time":1798220576.5630894,"scope":"lifecycle","text":"Running"},{"time":1798220576.649315,"scope":"lifecycle","text":"Stopping: user_delete: it was deleted"},{"time":1798220576.839999,"scope":"lifecycle","text":"Terminated: user_delete: it was deleted"}],"output":""}', NULL, NULL, NULL, 0);
INSERT INTO public.sandboxes (id, tenant, node, state, created, ended, hidden, handle, labels, document, pool, memory, cpus, gpus) VALUES ('909e43d5480689f2eca4', 'default', '', 'Failed', 1798220576.9574964, 1798220577.691563, false, '254f61b214e4b7b8eca0d12e2c81ed950e4f7bb049ae2cf4ba78b550b4056633', '', '{"id":"909e43d5480689f2eca4","tenant":"default","node":"","created":1798220576.9574964,"changed":1798220577.691563,"state":"Failed","message":"the entrypoint exited with code 3","metadata":{},"ended":1798220577.691563,"hidden":false,"reason":"entrypoint_exited","order":{"image":"host","snapshot":null,"template":null,"pool":null,"platform":null,"entrypoint":["sh","-c","echo last words; exit 3"],"limits":[null,null,null,null],"reserved":[null,null,null,null],"gpus":null,"intercept":false,"secure_access":false,"mounts":[],"pre_start":null,"periodic":[],"timeout":null,"renew_on_access":null,"nap":{"on_expiry":false,"wakes":false,"keep":null},"home":null,"extensions":{}},"expires":null,"family":"909e43d5480689f2eca4","retry_key":"254f61b214e4b7b8eca0d12e2c81ed950e4f7bb049ae2cf4ba78b550b4056633","fingerprint":"fef553208ed0ffb3f0e3386d6d2e840561ea703b6320a5420e62c4b68a07af3f","events":[{"time":1798220576.9583604,"scope":"lifecycle","text":"Pending"},{"time":1798220577.4434392,"scope":"lifecycle","text":"Running"},{"time":1798220577.6790268,"scope":"lifecycle","text":"Failed: entrypoint_exited: the entrypoint exited with code 3"}],"output":"last words\n"}', NULL, NULL, NULL, 0);
INSERT INTO public.sandboxes (id, tenant, node, state, created, ended, hidden, handle, labels, document, pool, memory, cpus, gpus) VALUES ('57dd7c63f71fd4029a90', 'default', '', 'Terminated', 1798220579.2573457, 1798220580.7987847, true, NULL, '<19d1df70a4c1a7702ca35a65efbf8f85>', '{"id":"57dd7c63f71fd4029a90","tenant":"default","node":"","created":1798220579.2573457,"changed":1798220580.7987847,"state":"Terminated","message":"built","metadata":{"pinfold/builds":"tpl_7b040104accfb226335f"},"ended":1798220580.7987847,"hidden":true,"reason":"user_delete","order":{"image":"host","snapshot":null,"template":null,"pool":null,"platform":null,"entrypoint":["sh","-c","echo prepared >/tmp/file; exec sleep 600"],"limits":[null,null,null,null],"reserved":[null,null,null,null],"gpus":null,"intercept":false,"secure_access":false,"mounts":[],"pre_start":null,"periodic":[],"timeout":7200,"renew_on_access":null,"nap":{"on_expiry":false,"wakes":false,"keep":null},"home":null,"extensions":{}},"expires":1798227779.9702218,"family":"57dd7c63f71fd4029a90","retry_key":null,"fingerprint":"","events":[{"time":1798220579.2696881,"scope":"lifecycle","text":"Pending"},{"time":1798220579.9702492,"scope":"lifecycle","text":"Running"},{"time":1798220580.5280664,"scope":"lifecycle","text":"Stopping: user_delete: built"},{"time":1798220580.7916698,"scope":"lifecycle","text":"Terminated: user_delete: built"}],"output":""}', NULL, NULL, NULL, 0);
INSERT INTO public.snapshots (id, tenant, node, state, created, ended, hidden, handle, labels, document) VALUES ('2fff059c6251315b017b', 'default', '', 'Ready', 1798220578.3654659, NULL, false, '607fff4e3d73f02ca492', '<7a5df43b38738cefca2263bf948d72ad>', '{"id":"2fff059c6251315b017b","tenant":"default","node":"","created":1798220578.3654659,"changed":1798220579.0203645,"state":"Ready","message":"","metadata":{"name":"served"},"ended":null,"hidden":false,"stored":"8867abba7fc2b7d9","parcel":null,"sandbox":"607fff4e3d73f02ca492","name":"served"}');
INSERT INTO public.templates (id, tenant, node, state, created, ended, hidden, handle, labels, document) VALUES ('tpl_7b040104accfb226335f', 'default', '', 'Succeeded', 1798220579.256935, NULL, false, NULL, '', '{"id":"tpl_7b040104accfb226335f","tenant":"default","node":"","created":1798220579.256935,"changed":1798220580.8470733,"state":"Succeeded","message":"","metadata":{},"ended":null,"hidden":false,"stored":"ec5abce08b1f487c","parcel":null,"recipe":{"image":"host","snapshot":null,"entrypoint":["sh","-c","echo prepared >/tmp/file; exec sleep 600"],"env":{"FROM":"template"},"limits":[null,null,null,null],"gpus":null,"egress":null},"probe":"cmd://test -s /tmp/file","warmup":null,"remarks":{"request":"{\"image\":\"host\",\"publish\":\"s3://bucket/path\",\"resource_limits\":null,\"entrypoint\":[\"sh\",\"-c\",\"echo prepared >/tmp/file; exec sleep 600\"],\"env\":{\"FROM\":\"template\"},\"metadata\":null,\"readiness\":{\"probe\":\"cmd://test -s /tmp/file\",\"warmup_seconds\":null},\"format\":\"overlaybd\"}"}}');
ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.facts
    ADD CONSTRAINT facts_pkey PRIMARY KEY (node, name);
ALTER TABLE ONLY public.nodes
    ADD CONSTRAINT nodes_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.pools
    ADD CONSTRAINT pools_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.sandboxes
    ADD CONSTRAINT sandboxes_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.snapshots
    ADD CONSTRAINT snapshots_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.templates
    ADD CONSTRAINT templates_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.volumes
    ADD CONSTRAINT volumes_pkey PRIMARY KEY (tenant, name);
CREATE INDEX ix_volumes_node ON public.volumes USING btree (node);
CREATE INDEX pools_by_age ON public.pools USING btree (tenant, hidden, created);
CREATE INDEX pools_by_end ON public.pools USING btree (ended, node);
CREATE INDEX pools_by_handle ON public.pools USING btree (tenant, handle);
CREATE INDEX sandboxes_by_age ON public.sandboxes USING btree (tenant, hidden, created);
CREATE INDEX sandboxes_by_end ON public.sandboxes USING btree (ended, node);
CREATE INDEX sandboxes_by_handle ON public.sandboxes USING btree (tenant, handle);
CREATE INDEX snapshots_by_age ON public.snapshots USING btree (tenant, hidden, created);
CREATE INDEX snapshots_by_end ON public.snapshots USING btree (ended, node);
CREATE INDEX snapshots_by_handle ON public.snapshots USING btree (tenant, handle);
CREATE INDEX templates_by_age ON public.templates USING btree (tenant, hidden, created);
CREATE INDEX templates_by_end ON public.templates USING btree (ended, node);
CREATE INDEX templates_by_handle ON public.templates USING btree (tenant, handle);
