foreach folder : ['dims', 'ir', 'passes', 'analysis', 'file', 'target', 'params', 'report', 'session']
  subdir(folder)
endforeach
