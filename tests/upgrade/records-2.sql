BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('2');
CREATE TABLE facts (
	node VARCHAR(253) NOT NULL, 
	name VARCHAR(1024) NOT NULL, 
	value TEXT NOT NULL, 
	PRIMARY KEY (node, name)
);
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
INSERT INTO "networks" VALUES('fc7257a6081a9cea256e','default','','Ready',1.79868509098469805712e+09,NULL,0,'10.208.0.0/22','','{"id":"fc7257a6081a9cea256e","tenant":"default","node":"","created":1798685090.984698,"changed":1798685090.984698,"state":"Ready","message":"","metadata":{},"ended":null,"hidden":false,"subnet":"10.208.0.0/22","family":"fc7257a6081a9cea256e"}','fc7257a6081a9cea256e');
INSERT INTO "networks" VALUES('e4d1ebace86deed74c61','default','','Ready',1.79868509099521207807e+09,NULL,0,'172.20.0.0/24','','{"id":"e4d1ebace86deed74c61","tenant":"default","node":"","created":1798685090.995212,"changed":1798685090.995212,"state":"Ready","message":"","metadata":{},"ended":null,"hidden":false,"subnet":"172.20.0.0/24","family":"fc7257a6081a9cea256e"}','fc7257a6081a9cea256e');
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
COMMIT;
