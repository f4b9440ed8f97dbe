foreach folder : ['dims', 'ir', 'passes', 'schedule', 'analysis', 'file', 'target', 'params', 'report', 'session']
  subdir(folder)
endforeach
