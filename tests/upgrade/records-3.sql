BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('3');
CREATE TABLE builds (
	id VARCHAR(128) NOT NULL, 
	tenant VARCHAR(63) NOT NULL, 
	node VARCHAR(253) NOT NULL, 
	state VARCHAR(16) NOT NULL, 
	created DOUBLE NOT NULL, 
	ended DOUBLE, 
	hidden BOOLEAN NOT NULL, 
	handle VARCHAR(64), 
	labels TEXT NOT NULL, 
	document TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "builds" VALUES('b39d0533-e9c9-4e60-b24c-ad5b16002c74','default','','Ready',1.7987117475318126678e+09,NULL,0,'586a866f990ab55e36de','','{"id":"b39d0533-e9c9-4e60-b24c-ad5b16002c74","tenant":"default","node":"","created":1798711747.5318127,"changed":1798711748.3986328,"state":"Ready","message":"","metadata":{},"ended":null,"hidden":false,"name":"built","tags":{"v1":1798711747.531729},"limits":[2147483648,2.0,null,null],"start":null,"ready":null,"step":0,"log":[]}');
INSERT INTO "builds" VALUES('b39d0533-e9c9-4e60-b24c-ad5b16002c74-log','default','','Waiting',1.7987117475318126678e+09,1.79871174839678382869e+09,1,'bce921d92806a78bbf95','','{"id":"b39d0533-e9c9-4e60-b24c-ad5b16002c74-log","tenant":"default","node":"","created":1798711747.5318127,"changed":1798711747.5318127,"state":"Waiting","message":"","metadata":{},"ended":1798711748.3967838,"hidden":true,"name":"b39d0533-e9c9-4e60-b24c-ad5b16002c74","tags":{"v1":1798711747.531729},"limits":[2147483648,2.0,null,null],"start":null,"ready":null,"step":0,"log":[[1798711748.1587594,"[1/5] FROM tiny"],[1798711748.160139,"[2/5] USER 0"],[1798711748.160181,"[3/5] RUN [the user `user`, with sudo]"],[1798711748.3300304,"[4/5] USER user"],[1798711748.3302426,"[5/5] WORKDIR /home/user"]]}');
CREATE TABLE facts (
	node VARCHAR(253) NOT NULL, 
	name VARCHAR(1024) NOT NULL, 
	value TEXT NOT NULL, 
	PRIMARY KEY (node, name)
);
CREATE TABLE images (
	id VARCHAR(128) NOT NULL, 
	tenant VARCHAR(63) NOT NULL, 
	node VARCHAR(253) NOT NULL, 
	state VARCHAR(16) NOT NULL, 
	created DOUBLE NOT NULL, 
	ended DOUBLE, 
	hidden BOOLEAN NOT NULL, 
	handle VARCHAR(64), 
	labels TEXT NOT NULL, 
	document TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "images" VALUES('9c6a77ae185133b70e0b7987fe6238a4440cc551','default','','Ready',1.79871174838094091416e+09,NULL,0,'3547d7cd9bca001bcc82602fa6acf080aa56353ed2d9f2884547d4ce4e62b0c7','','{"id":"9c6a77ae185133b70e0b7987fe6238a4440cc551","tenant":"default","node":"","created":1798711748.380941,"changed":1798711748.380941,"state":"Ready","message":"","metadata":{},"ended":null,"hidden":false,"name":"templates.invalid/builds:b39d0533-e9c9-4e60-b24c-ad5b16002c74","image":"sha256:3547d7cd9bca001bcc82602fa6acf080aa56353ed2d9f2884547d4ce4e62b0c7","in_registry":null,"platform":"linux/amd64","layers":2,"size":2130351,"config":{"architecture":"amd64","config":{"Env":["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],"User":"user","WorkingDir":"/home/user"},"created":"2026-12-31T10:09:08Z","history":[{"created_by":"pinfold image import"},{"created":"2026-12-31T10:09:08Z","created_by":"USER 0","empty_layer":true},{"created":"2026-12-31T10:09:08Z","created_by":"RUN [the user `user`, with sudo]"},{"created":"2026-12-31T10:09:08Z","created_by":"USER user","empty_layer":true},{"created":"2026-12-31T10:09:08Z","created_by":"WORKDIR /home/user","empty_layer":true}],"os":"linux","rootfs":{"diff_ids":["sha256:a064c27f22b96f4f15d1cc491d6c4985adf0718c992055ebb4866e636cf53b5b","sha256:6cdd807f14317435be54a13ecdf81fe98a4d4725f3bda78074567c3e2a2d9c3f"],"type":"layers"}}}');
CREATE TABLE networks (
	id VARCHAR(128) NOT NULL, 
	tenant VARCHAR(63) NOT NULL, 
	node VARCHAR(253) NOT NULL, 
	state VARCHAR(16) NOT NULL, 
	created DOUBLE NOT NULL, 
	ended DOUBLE, 
	hidden BOOLEAN NOT NULL, 
	handle VARCHAR(64), 
	labels TEXT NOT NULL, 
	document TEXT NOT NULL, 
	family VARCHAR(128) NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "networks" VALUES('492c94bced198db4b3b5','default','','Ready',1.79871174713316226007e+09,NULL,0,'10.208.0.0/22','','{"id":"492c94bced198db4b3b5","tenant":"default","node":"","created":1798711747.1331623,"changed":1798711747.1331623,"state":"Ready","message":"","metadata":{},"ended":null,"hidden":false,"subnet":"10.208.0.0/22","family":"492c94bced198db4b3b5"}','492c94bced198db4b3b5');
INSERT INTO "networks" VALUES('090547e4e2425a71bbf9','default','','Ready',1.79871174714325547218e+09,NULL,0,'172.20.0.0/24','','{"id":"090547e4e2425a71bbf9","tenant":"default","node":"","created":1798711747.1432555,"changed":1798711747.1432555,"state":"Ready","message":"","metadata":{},"ended":null,"hidden":false,"subnet":"172.20.0.0/24","family":"492c94bced198db4b3b5"}','492c94bced198db4b3b5');
CREATE TABLE nodes (
	name VARCHAR(253) NOT NULL, 
	home VARCHAR(32) NOT NULL, 
	seen DOUBLE NOT NULL, 
	draining BOOLEAN NOT NULL, 
	report TEXT NOT NULL, 
	PRIMARY KEY (name)
);
CREATE TABLE pools (
	id VARCHAR(128) NOT NULL, 
	tenant VARCHAR(63) NOT NULL, 
	node VARCHAR(253) NOT NULL, 
	state VARCHAR(16) NOT NULL, 
	created DOUBLE NOT NULL, 
	ended DOUBLE, 
	hidden BOOLEAN NOT NULL, 
	handle VARCHAR(64), 
	labels TEXT NOT NULL, 
	document TEXT NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE sandboxes (
	id VARCHAR(128) NOT NULL, 
	tenant VARCHAR(63) NOT NULL, 
	node VARCHAR(253) NOT NULL, 
	state VARCHAR(16) NOT NULL, 
	created DOUBLE NOT NULL, 
	ended DOUBLE, 
	hidden BOOLEAN NOT NULL, 
	handle VARCHAR(64), 
	labels TEXT NOT NULL, 
	document TEXT NOT NULL, 
	pool VARCHAR(63), 
	memory DOUBLE, 
	cpus DOUBLE, 
	gpus DOUBLE, 
	PRIMARY KEY (id)
);
CREATE TABLE secrets (
	id VARCHAR(128) NOT NULL, 
	tenant VARCHAR(63) NOT NULL, 
	node VARCHAR(253) NOT NULL, 
	state VARCHAR(16) NOT NULL, 
	created DOUBLE NOT NULL, 
	ended DOUBLE, 
	hidden BOOLEAN NOT NULL, 
	handle VARCHAR(64), 
	labels TEXT NOT NULL, 
	document TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "secrets" VALUES('sec_f3669701737201364e64','default','','Ready',1.7987117485800683498e+09,NULL,0,'3c469e9d6c5875d37a43','','{"id":"sec_f3669701737201364e64","tenant":"default","node":"","created":1798711748.5800683,"changed":1798711748.5800683,"state":"Ready","message":"","metadata":{},"ended":null,"hidden":false,"name":"token","reference":"token","version":1,"sealed":["gAAAAABrNinEw8bvI-ta7YtLYF7gf8k7pJPmlJ4Mr4pQyF6_7QlxZuoJRiYoC6991xEQdw2uQdZqYOAjlhkoyNAiXt0VPu-yoA=="]}');
CREATE TABLE snapshots (
	id VARCHAR(128) NOT NULL, 
	tenant VARCHAR(63) NOT NULL, 
	node VARCHAR(253) NOT NULL, 
	state VARCHAR(16) NOT NULL, 
	created DOUBLE NOT NULL, 
	ended DOUBLE, 
	hidden BOOLEAN NOT NULL, 
	handle VARCHAR(64), 
	labels TEXT NOT NULL, 
	document TEXT NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE templates (
	id VARCHAR(128) NOT NULL, 
	tenant VARCHAR(63) NOT NULL, 
	node VARCHAR(253) NOT NULL, 
	state VARCHAR(16) NOT NULL, 
	created DOUBLE NOT NULL, 
	ended DOUBLE, 
	hidden BOOLEAN NOT NULL, 
	handle VARCHAR(64), 
	labels TEXT NOT NULL, 
	document TEXT NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE volumes (
	tenant VARCHAR(63) NOT NULL, 
	name VARCHAR(253) NOT NULL, 
	node VARCHAR(253) NOT NULL, 
	PRIMARY KEY (tenant, name)
);
CREATE INDEX sandboxes_by_age ON sandboxes (tenant, hidden, created);
CREATE INDEX sandboxes_by_handle ON sandboxes (tenant, handle);
CREATE INDEX sandboxes_by_end ON sandboxes (ended, node);
CREATE INDEX snapshots_by_age ON snapshots (tenant, hidden, created);
CREATE INDEX snapshots_by_handle ON snapshots (tenant, handle);
CREATE INDEX snapshots_by_end ON snapshots (ended, node);
CREATE INDEX templates_by_age ON templates (tenant, hidden, created);
CREATE INDEX templates_by_handle ON templates (tenant, handle);
CREATE INDEX templates_by_end ON templates (ended, node);
CREATE INDEX pools_by_age ON pools (tenant, hidden, created);
CREATE INDEX pools_by_handle ON pools (tenant, handle);
CREATE INDEX pools_by_end ON pools (ended, node);
CREATE INDEX ix_volumes_node ON volumes (node);
CREATE INDEX ix_networks_family ON networks (family);
CREATE INDEX networks_by_age ON networks (tenant, hidden, created);
CREATE INDEX networks_by_handle ON networks (tenant, handle);
CREATE INDEX networks_by_end ON networks (ended, node);
CREATE INDEX images_by_age ON images (tenant, hidden, created);
CREATE INDEX images_by_handle ON images (tenant, handle);
CREATE INDEX images_by_end ON images (ended, node);
CREATE INDEX builds_by_age ON builds (tenant, hidden, created);
CREATE INDEX builds_by_handle ON builds (tenant, handle);
CREATE INDEX builds_by_end ON builds (ended, node);
CREATE INDEX secrets_by_age ON secrets (tenant, hidden, created);
CREATE INDEX secrets_by_handle ON secrets (tenant, handle);
CREATE INDEX secrets_by_end ON secrets (ended, node);
COMMIT;
